#pragma once

#include "engine/keys.h"

namespace uroce::engine {

// What has been revoked. Only those who may be using it are waited for.
struct Scope {
  static Scope of_qp(QpId qp) { return {.qp = qp}; }
  static Scope of_key(uint32_t key) { return {.key = key}; }
  static Scope of_xrc_srq(uint16_t index) { return {.xrc_srq = index}; }
  static Scope of_everything() { return {.is_everything = true}; }

  bool covers(QpId used_qp, uint32_t used_key, uint32_t used_xrc_srq) const {
    return is_everything || (qp != QpId::kNone && qp == used_qp) || (xrc_srq != 0 && xrc_srq == used_xrc_srq) ||
           (key != 0 && (key_index(key) == key_index(used_key) || used_key == kAnyKey));
  }

  QpId qp = QpId::kNone;
  uint32_t key = 0;
  uint32_t xrc_srq = 0;
  bool is_everything = false;
};

}  // namespace uroce::engine
