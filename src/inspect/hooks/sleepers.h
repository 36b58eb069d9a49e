#pragma once

namespace uroce::inspect {

// Whether a thread of this process is blocked until that descriptor is readable: in read, poll, select or epoll_wait.
// False if /proc does not tell.
bool is_any_thread_asleep_on(int descriptor);

}  // namespace uroce::inspect
