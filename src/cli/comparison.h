// Prints how profiles differ.
#pragma once

#include "profile/description.h"

namespace uroce::cli {

void diff_profiles(const std::vector<Description>& pair);
// Of the built-in ones, as Markdown.
void print_table(const std::vector<Description>& descriptions);

}  // namespace uroce::cli
