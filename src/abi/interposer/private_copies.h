// Copies of libibverbs and librdmacm that preloading alone does not replace.
//
// An auditing library (LD_AUDIT) would see them all. But it fixes the size of static TLS before the program's own
// libraries are known, and before glibc 2.35 it slows every call between libraries.
#pragma once

namespace uroce::interposer {

using LookUp = void* (*)(void* handle, const char* name);

// The soname of ours, if `file` names a copy of it. Else null.
const char* library_in_place_of(const char* file) noexcept;

// Call before an object is loaded that looks among its own dependencies first, or only there.
void expect_private_bindings() noexcept;

// Binds the object and its dependencies to us, if they were loaded so. Gives our function if `name` is one of a
// private copy, and else null.
void* take_over(void* handle, const char* name, LookUp look_up) noexcept;

}  // namespace uroce::interposer
