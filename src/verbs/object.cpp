#include "verbs/object.h"

#include "verbs/context.h"

namespace uroce::verbs {

Object::Object(Context& context) : owner_(context), id_(context.runtime().objects().next_id()) {
  if (const Status status = context.device().check_working(); !status.ok()) throw Refusal{*status.broken};
  if (context.runtime().audit() != nullptr) created_at_ = diag::CallSite::here();
}

}  // namespace uroce::verbs
