#include "shm/sealed.h"

#ifdef UROCE_VALGRIND
#include <valgrind/memcheck.h>
#endif

namespace uroce::shm {

void mark_defined([[maybe_unused]] const void* bytes, [[maybe_unused]] size_t size) noexcept {
#ifdef UROCE_VALGRIND
  VALGRIND_MAKE_MEM_DEFINED(bytes, size);
#endif
}

}  // namespace uroce::shm
