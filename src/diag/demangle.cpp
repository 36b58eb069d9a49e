#include "diag/demangle.h"

#include <cxxabi.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <utility>

namespace uroce::diag {
namespace {

// Rust's older scheme is that of C++, with a hash as the last name and escapes for what a symbol cannot hold.
std::string without_rust_escapes(std::string name) {
  constexpr size_t kHashLetters = 16;
  constexpr auto kEscapes = std::to_array<std::pair<std::string_view, std::string_view>>({{"::_$", "::$"},
                                                                                          {"$LT$", "<"},
                                                                                          {"$GT$", ">"},
                                                                                          {"$RF$", "&"},
                                                                                          {"$BP$", "*"},
                                                                                          {"$LP$", "("},
                                                                                          {"$RP$", ")"},
                                                                                          {"$C$", ","},
                                                                                          {"$SP$", "@"},
                                                                                          {"$u20$", " "},
                                                                                          {"$u27$", "'"},
                                                                                          {"$u2b$", "+"},
                                                                                          {"$u3b$", ";"},
                                                                                          {"$u5b$", "["},
                                                                                          {"$u5d$", "]"},
                                                                                          {"$u7b$", "{"},
                                                                                          {"$u7d$", "}"},
                                                                                          {"..", "::"}});
  const size_t hash = name.rfind("::h");
  if (hash == std::string::npos || name.size() != hash + 3 + kHashLetters ||
      name.find_first_not_of("0123456789abcdef", hash + 3) != std::string::npos)
    return name;
  name.resize(hash);
  if (name.starts_with("_$")) name.erase(0, 1);
  for (const auto& [escape, plain] : kEscapes) {
    for (size_t at = 0; (at = name.find(escape, at)) != std::string::npos; at += plain.size())
      name.replace(at, escape.size(), plain);
  }
  return name;
}

// Rust's "v0" scheme, from the rustc book. Generic arguments are read and left out, as the older scheme leaves them.
// Throws std::out_of_range for what it cannot read.
// NOLINTBEGIN(misc-no-recursion)
class RustSymbol {
 public:
  explicit RustSymbol(std::string_view after_prefix) : text_(after_prefix) {}

  std::string path() {
    switch (const char tag = next(); tag) {
      case 'C': return disambiguator(), identifier();
      case 'N': {
        const bool is_closure = next() == 'C';
        const std::string outer = path();
        disambiguator();
        const std::string name = identifier();
        return is_closure ? outer + "::{{closure}}" : (name.empty() ? outer : outer + "::" + name);
      }
      case 'M': return disambiguator(), path(), type();
      case 'X': disambiguator(), path(); [[fallthrough]];
      case 'Y': {
        const std::string self = type();
        return '<' + self + " as " + path() + '>';
      }
      case 'I': {
        std::string name = path();
        while (!take('E')) argument();
        return name;
      }
      case 'B': return earlier(&RustSymbol::path);
      default: throw std::out_of_range{"no path"};
    }
  }

 private:
  char next() {
    constexpr unsigned kMostSteps = 4096;  // Back references can multiply the work.
    if (++steps_ > kMostSteps) throw std::out_of_range{"too long"};
    return text_.at(at_++);
  }
  bool take(char wanted) { return text_.at(at_) == wanted && next() != 0; }

  size_t base_62() {
    constexpr std::string_view kDigits = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    if (take('_')) return 0;
    size_t value = 0;
    while (!take('_')) value = value * kDigits.size() + kDigits.find(next());
    return value + 1;
  }
  void skip_number_after(char tag) {
    if (take(tag)) base_62();
  }
  void disambiguator() { skip_number_after('s'); }

  std::string identifier() {
    take('u');
    size_t length = 0;
    if (take('0')) return {};
    while (std::isdigit(static_cast<unsigned char>(text_.at(at_))) != 0) length = length * 10 + (next() - '0');
    take('_');
    const std::string_view name = text_.substr(at_, length);
    at_ += name.size();
    return std::string{name};
  }

  std::string earlier(std::string (RustSymbol::*part)()) {
    const size_t place = base_62();
    const size_t after = std::exchange(at_, place);
    std::string name = (this->*part)();
    at_ = after;
    return name;
  }

  void constant() {
    if (take('B')) return static_cast<void>(base_62());
    if (take('p')) return;
    while (next() != '_') {
    }
  }

  void argument() {
    if (take('L')) return static_cast<void>(base_62());
    take('K') ? constant() : static_cast<void>(type());
  }

  std::string function_type() {
    skip_number_after('G');
    take('U');
    if (take('K') && !take('C')) identifier();
    while (!take('E')) type();
    return type(), "fn";
  }

  std::string trait_object() {
    std::string name = "dyn";
    for (skip_number_after('G'); !take('E');) {
      name += ' ' + path();
      while (take('p')) identifier(), type();
    }
    skip_number_after('L');
    return name;
  }

  std::string type() {
    constexpr std::array kBasic{"i8",    "bool", "char", "f64", "str",  "f32",  "?",   "u8", "isize",
                                "usize", "?",    "i32",  "u32", "i128", "u128", "_",   "?",  "?",
                                "i16",   "u16",  "()",   "...", "?",    "i64",  "u64", "!"};
    switch (const char tag = next(); tag) {
      case 'R': return skip_number_after('L'), '&' + type();
      case 'Q': return skip_number_after('L'), "&mut " + type();
      case 'P': return "*const " + type();
      case 'O': return "*mut " + type();
      case 'S': return '[' + type() + ']';
      case 'A': {
        const std::string element = type();
        return constant(), '[' + element + "; _]";
      }
      case 'T': {
        std::string members;
        while (!take('E')) members += (members.empty() ? "" : ", ") + type();
        return '(' + members + ')';
      }
      case 'F': return function_type();
      case 'D': return trait_object();
      case 'B': return earlier(&RustSymbol::type);
      default: return tag >= 'a' && tag <= 'z' ? kBasic.at(tag - 'a') : (--at_, path());
    }
  }

  std::string_view text_;
  size_t at_ = 0;
  unsigned steps_ = 0;
};
// NOLINTEND(misc-no-recursion)

}  // namespace

std::string demangled(const std::string& symbol) {
  try {
    if (symbol.starts_with("_R")) return RustSymbol{std::string_view{symbol}.substr(2)}.path();
  } catch (const std::out_of_range&) {
    return symbol;
  }
  const std::string whole = symbol.substr(0, symbol.find(".llvm."));
  const std::unique_ptr<char, decltype(&std::free)> plain{
      whole.starts_with("_Z") ? __cxxabiv1::__cxa_demangle(whole.c_str(), nullptr, nullptr, nullptr) : nullptr,
      std::free};
  return plain ? without_rust_escapes(plain.get()) : symbol;
}

}  // namespace uroce::diag
