// Reading and writing profiles: the built-in ones, TOML files, and pasted `ibv_devinfo -v`.
#pragma once

#include "profile/description.h"

namespace uroce {

// `generic` first.
Words builtin_names();
bool is_builtin(std::string_view name);

// `source` is a built-in name, a path, or the text itself if it has several lines. What the user should know of
// a paste is added to `notes`. Throws SettingError.
Description load_description(const std::string& source, Words* notes = nullptr);

// All of a file, or of standard input for "-". Refuses more than 1 MiB.
std::string read_input(const std::string& path);

// A file that load_description accepts, with each value's mark. It extends `base` if that is given.
std::string to_toml(const Statements& statements, std::string_view base = {});

}  // namespace uroce
