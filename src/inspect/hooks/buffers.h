// Looking at the program's registered bytes, which may have been protected, unmapped or freed since.
#pragma once

#include <optional>
#include <string>

#include "engine/keys.h"

namespace uroce::inspect {

// Fills what the specification leaves undefined.
inline constexpr std::byte kJunk{0xa5};

// The bytes of one SGE, at this process's addresses.
struct Buffer : mem::Range {
  uint32_t key;
  bool is_pinned;

  std::byte* data() const { return pointer_to(begin); }
};

// Empty unless a region with that key covers it and grants `right`. The request then fails in the usual way.
std::optional<Buffer> buffer_of(const engine::Process& self, PdId pd, const ibv_sge& sge, uint32_t right);

// Each of these fails if the CPU may not touch the bytes.
std::optional<uint32_t> digest_of(std::span<const Buffer> buffers);
bool fill_with_junk(mem::Range range);
bool is_all_junk(mem::Range range);

// Memory that is only protected is still the device's to use.
bool is_unmapped(const Buffer& buffer);

// Tells the memory checker, if the program does not own all of the bytes. `request` names it.
void check_owned(mem::Range range, bool is_write, const void* posted_from, std::string_view request);

// A line for an explanation that has a second site, such as "\n  posted at main+0x4c (server.c:31)". It is empty if the
// site is not known. Any thread may call it.
std::string line_about(std::string_view verb, const void* site);

}  // namespace uroce::inspect
