// uroce top
#include <fmt/format.h>
#include <unistd.h>

#include <CLI/CLI.hpp>

#include "base/system.h"
#include "base/words.h"
#include "cli/commands.h"
#include "cli/overview.h"

#define NCURSES_NOMACROS
#include <curses.h>

namespace uroce::cli {
namespace {

class Screen : Immovable {
 public:
  Screen() {
    if (isatty(STDOUT_FILENO) == 0 || isatty(STDIN_FILENO) == 0)
      throw SettingError("top needs a terminal; use `uroce stat`");
    if (newterm(nullptr, stdout, stdin) == nullptr) throw SettingError("the terminal that TERM names is unknown here");
    cbreak();
    noecho();
    curs_set(0);
    keypad(stdscr, true);
  }
  ~Screen() { endwin(); }
};

void draw(const std::vector<std::string>& lines, int first) {
  erase();
  attron(A_REVERSE);
  addnstr(fmt::format("{:{}}", "uroce top    q: quit    arrows, PgUp, PgDn: scroll", COLS).c_str(), COLS);
  attroff(A_REVERSE);
  for (int row = 1; row < LINES && first + row <= std::ssize(lines); ++row)
    mvaddnstr(row, 0, lines[first + row - 1].c_str(), COLS);
  refresh();
}

int rows_scrolled_by(int key) {
  switch (key) {
    case KEY_DOWN: return 1;
    case KEY_UP: return -1;
    case KEY_NPAGE: return LINES - 1;
    case KEY_PPAGE: return 1 - LINES;
    default: return 0;
  }
}

void watch(std::chrono::duration<double> interval) {
  const Screen screen;
  Overview overview = take_overview();
  auto taken_at = std::chrono::steady_clock::now();
  int first = 0;
  for (int key = 0; key != 'q' && isatty(STDIN_FILENO) != 0; key = getch()) {
    if (std::chrono::steady_clock::now() >= taken_at + interval) {
      const Overview before = std::exchange(overview, take_overview());
      add_rates(overview, before);
      taken_at = std::chrono::steady_clock::now();
    }
    const std::vector<std::string> lines = lines_of(overview, COLS);
    first = std::clamp(first + rows_scrolled_by(key), 0, std::max(static_cast<int>(lines.size()) + 1 - LINES, 0));
    draw(lines, first);
    const auto left =
        std::chrono::ceil<std::chrono::milliseconds>(taken_at + interval - std::chrono::steady_clock::now());
    timeout(std::max(static_cast<int>(left.count()), 1));
  }
}

}  // namespace

void add_top(CLI::App& app) {
  auto seconds = std::make_shared<double>(1);
  CLI::App* top = app.add_subcommand("top", "Watch the running processes and their QPs");
  top->add_option("--interval", *seconds, "Time between updates (default: 1)")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.05, 3600.0).description(""));
  top->callback([seconds] { watch(std::chrono::duration<double>{*seconds}); });
}

}  // namespace uroce::cli
