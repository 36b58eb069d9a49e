#include "verbs/registry.h"

#include <thread>
#include <vector>

#include "verbs/context.h"
#include "verbs/process.h"

namespace uroce::verbs {
namespace {

void await_acknowledgements(const Object& object, std::string_view name) {
  using namespace std::chrono_literals;
  const ControlReleased others_may_call_verbs;
  for (Instant complain_at = Clock::now() + 1s; object.events_owed() > 0; std::this_thread::sleep_for(500us)) {
    if (Clock::now() < complain_at) continue;
    complain_at = kNever;
    explain(reject(rule::kEventsUnacknowledged, "{} of its events are not acknowledged", object.events_owed()),
            "destroying a {} is waiting", name);
  }
}

}  // namespace

Object::Object(Context& context) : owner_(context), id_(context.adapter().objects().next_id()) {}

Object* Registry::object_with(uint32_t id) const {
  const auto found = objects_.find(id);
  return found == objects_.end() ? nullptr : found->second.object.get();
}

Object* Registry::object_at(const void* pointer) const {
  const auto id = ids_.find(pointer);
  Object* object = id == ids_.end() ? nullptr : object_with(id->second);
  const auto* alias = dynamic_cast<AliasBase*>(object);
  return alias == nullptr ? object : object_with(alias->target());
}

std::unique_ptr<Object> Registry::extract(uint32_t id) {
  auto node = objects_.extract(id);
  ids_.erase(node.mapped().pointer);
  return std::move(node.mapped().object);
}

void Registry::check_same_file(const Object& object, const Context& context, std::string_view name) {
  if (object.owner().file() != context.file()) refuse(rule::kForeignObject, "the {} was made on another context", name);
}

void Registry::destroy(Object& object, std::string_view name) {
  if (object.users() != 0) refuse(rule::kObjectInUse, "{} other objects still use this {}", object.users(), name);
  object.retire();
  const std::unique_ptr<Object> dying = extract(object.id());
  if (dying->events_owed() > 0) await_acknowledgements(*dying, name);
}

void Registry::forget_alias(const void* pointer) {
  const auto id = ids_.find(pointer);
  if (id != ids_.end() && dynamic_cast<AliasBase*>(object_with(id->second)) != nullptr) extract(id->second);
}

// Newest first is nearly the order of dependence. Further passes take what had to wait.
void Registry::destroy_all(const std::function<bool(const Object&)>& doomed) {
  std::vector<Object*> left;
  for (const auto& [id, entry] : objects_) {
    if (doomed(*entry.object)) left.push_back(entry.object.get());
  }
  std::reverse(left.begin(), left.end());
  const auto destroyed = [&](Object* object) {
    if (object->users() != 0) return false;
    try {
      object->retire();
    } catch (const Refusal&) {
      return false;
    }
    extract(object->id());
    return true;
  };
  while (std::erase_if(left, destroyed) != 0) {
  }
}

}  // namespace uroce::verbs
