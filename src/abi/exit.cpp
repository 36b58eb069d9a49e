#include "abi/boundary.h"

UROCE_EXPORT void uroce_before_exit() noexcept {
  if (uroce::verbs::Adapter* adapter = uroce::verbs::running_adapter()) adapter->wire().send_last_acks();
}
