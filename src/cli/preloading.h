// Tells the user when a program will ignore LD_PRELOAD.
#pragma once

#include <string>

namespace uroce::cli {

// `program` is looked up as execvp does. It may still run, since its children can be preloaded.
void note_if_preloading_fails(const std::string& program);

}  // namespace uroce::cli
