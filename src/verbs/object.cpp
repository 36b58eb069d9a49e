#include "verbs/object.h"

#include "verbs/context.h"

namespace uroce::verbs {

Object::Object(Context& context) : owner_(context), id_(context.runtime().objects().next_id()) {
  if (const Status status = context.device().check_working(); !status.ok()) throw Refusal{*status.broken};
}

std::string Object::label() const { return fmt::format("with handle {}", id_); }

}  // namespace uroce::verbs
