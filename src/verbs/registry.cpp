#include "verbs/registry.h"

#include <fmt/ranges.h>

#include <thread>
#include <vector>

#include "verbs/context.h"
#include "verbs/process.h"

namespace uroce::verbs {

void await_acknowledgements(const std::function<int32_t()>& owed, std::string_view name, std::string_view by) {
  using namespace std::chrono_literals;
  if (owed() <= 0) return;
  const ControlReleased others_may_call_verbs{control_mutex()};
  for (Instant complain_at = Clock::now() + 1s; owed() > 0; std::this_thread::sleep_for(100us)) {
    if (Clock::now() < complain_at) continue;
    complain_at = kNever;
    explain(
        reject(rule::kEventsUnacknowledged,
               "{} of its events are not acknowledged\n  fix: pass each of them to {} before this call", owed(), by),
        "destroying the {} is waiting", name);
  }
}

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

Registry::Entry Registry::extract(uint32_t id) {
  auto node = objects_.extract(id);
  ids_.erase(node.mapped().pointer);
  return std::move(node.mapped());
}

void Registry::dispose(Entry entry) {
  inspect::Audit* audit = entry.object->owner().runtime().audit();
  if (audit != nullptr) audit->remove(entry.pointer);
  std::string name = fmt::format("the {} {}", entry.kind, entry.object->label());
  void* memory = dynamic_cast<void*>(entry.object.get());
  std::destroy_at(entry.object.release());
  inventory().quarantine.hold(entry.pointer, memory, std::move(name), audit != nullptr && audit->is_strict());
}

void Registry::report_leaks(const std::function<bool(const Object&)>& chosen, std::string_view occasion,
                            const Leaks& others) const {
  Leaks newest = others;
  std::map<std::string_view, size_t> counts;
  if (others.count != 0) counts[others.kind] = others.count;
  for (const auto& [id, entry] : objects_) {
    if (!chosen(*entry.object) || entry.object->made_by_library) continue;
    newest = {entry.kind, ++counts[entry.kind], entry.object->created_at()};
    note_device_of(*entry.object);
  }
  if (counts.empty()) return;
  Words parts;
  for (const auto& [kind, count] : counts) parts.push_back(fmt::format("{} {}{}", count, kind, count == 1 ? "" : "s"));
  explain(diag::Origin::created_at(newest.newest_created_at),
          reject(rule::kLeak, "{}; the newest is a {}", fmt::to_string(fmt::join(parts, ", ")), newest.kind),
          "{}, and objects are left", occasion);
}

void Registry::note_device_of(const Object& object) { diag::note_subject(object.owner().device().index()); }

std::string Registry::users_of(const Object& object) const {
  constexpr size_t kMostNamed = 4;
  Words names;
  for (const auto& [id, entry] : objects_) {
    if (entry.object->uses(object)) names.push_back(fmt::format("{} {}", entry.kind, entry.object->label()));
    if (names.size() > kMostNamed) return names.back() = "others", fmt::format("{}", fmt::join(names, ", "));
  }
  return names.empty() ? "an object that another thread is destroying" : fmt::format("{}", fmt::join(names, ", "));
}

// libibverbs sends the handle to the kernel through the context that the structure names.
void Registry::check_own_context(const Object& object, const ibv_context* named, std::string_view name) {
  if (named == &object.owner().context || Context::find(named).file() == object.owner().file()) return;
  refuse(
      rule::kStaleObject,
      "the {}'s context is {}, which has no handle {}; it was made on {}\n  fix: look for a store into its structure",
      name, static_cast<const void*>(named), object.id(), static_cast<const void*>(&object.owner().context));
}

void Registry::check_same_file(const Object& object, const Context& context, std::string_view name) {
  if (object.owner().file() == context.file()) return;
  diag::note_subject(std::nullopt);
  refuse(rule::kForeignObject, "the {} {} was made on another context: {} of {}, where this call is on {} of {}", name,
         object.label(), static_cast<const void*>(&object.owner().context),
         std::string_view{object.owner().device().name}, static_cast<const void*>(&context.context),
         std::string_view{context.device().name});
}

void Registry::destroy(Object& object, std::string_view name) {
  if (object.users() != 0) refuse(rule::kObjectInUse, "this {} is still used by {}", name, users_of(object));
  object.retire();
  Entry dying = extract(object.id());
  await_acknowledgements([&] { return object.events_owed(); }, name,
                         name == "CQ" ? "ibv_ack_cq_events, or ibv_ack_async_event," : "ibv_ack_async_event");
  dispose(std::move(dying));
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
    dispose(extract(object->id()));
    return true;
  };
  while (std::erase_if(left, destroyed) != 0) {
  }
}

}  // namespace uroce::verbs
