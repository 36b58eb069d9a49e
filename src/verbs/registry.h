// Owns every live object, and finds it from the program's pointer without trusting that pointer.
// Each object type T names the C struct that it extends as T::Public, and itself as T::kName.
#pragma once

#include <infiniband/verbs.h>

#include <functional>
#include <map>
#include <memory>
#include <unordered_map>

#include "diag/explain.h"
#include "verbs/object.h"

namespace uroce::verbs {

// What an import gives: a second C struct for one object.
class AliasBase : public Object {
 public:
  AliasBase(Context& context, uint32_t target) : Object(context), target_(target) {}
  uint32_t target() const { return target_; }

 private:
  uint32_t target_;
};

template <class C>
class Alias final : public AliasBase, public C {
 public:
  using Public = C;
  static constexpr std::string_view kName = "import";
  Alias(Context& context, uint32_t target, const C& fields) : AliasBase(context, target), C(fields) {}
};

// Lets go of the control lock until `owed` gives 0, and says so if that takes long. `by` acknowledges such an event.
void await_acknowledgements(const std::function<int32_t()>& owed, std::string_view name, std::string_view by);

// Of one kind.
struct Leaks {
  std::string_view kind;
  size_t count = 0;
  const void* newest_created_at = nullptr;
};

class Registry : Immovable {
 public:
  uint32_t next_id() { return ++last_id_; }

  template <class T, class... Args>
  typename T::Public* create(Args&&... args) {
    auto object = std::make_unique<T>(std::forward<Args>(args)...);
    typename T::Public* pointer = nullptr;
    if constexpr (std::is_base_of_v<typename T::Public, T>) {
      pointer = object.get();
    } else {
      pointer = object->as_public();
    }
    const uint32_t id = object->id();
    objects_.emplace(id, Entry{std::move(object), pointer, T::kName});
    ids_.emplace(pointer, id);
    return pointer;
  }

  template <class T>
  T& find(const typename T::Public* pointer) const {
    if (pointer == nullptr) refuse(rule::kBadArgument, "the {} is NULL", T::kName);
    auto* object = dynamic_cast<T*>(object_at(pointer));
    if (object == nullptr)
      refuse(rule::kStaleObject, "there is no {} at {}: it was destroyed, or belongs to a parent process", T::kName,
             static_cast<const void*>(pointer));
    if constexpr (requires { pointer->handle; }) {
      if (pointer->handle != object->id())
        refuse(rule::kStaleObject, "the {}'s handle is {}, but was {}\n  fix: look for a store into its structure",
               T::kName, pointer->handle, object->id());
      check_own_context(*object, pointer->context, T::kName);
    }
    note_device_of(*object);
    return *object;
  }

  // Also checks that it may be used with `context`.
  template <class T>
  T& find(const typename T::Public* pointer, const Context& context) const {
    T& object = find<T>(pointer);
    check_same_file(object, context, T::kName);
    return object;
  }

  template <class T>
  T& find_by_handle(uint32_t handle, const Context& context) const {
    auto* object = dynamic_cast<T*>(object_with(handle));
    if (object == nullptr) refuse(rule::kStaleObject, "no {} has handle {}", T::kName, handle);
    check_same_file(*object, context, T::kName);
    return *object;
  }

  // May let go of the control lock while it waits for events to be acknowledged.
  template <class T>
  void destroy(const typename T::Public* pointer) {
    destroy(find<T>(pointer), T::kName);
    forget_alias(pointer);
  }
  void forget_alias(const void* pointer);
  void report_leaks(const std::function<bool(const Object&)>& chosen, std::string_view occasion,
                    const Leaks& others = {}) const;
  void destroy_all(const std::function<bool(const Object&)>& doomed);

  template <class T, class Callback>
  void for_each(Callback visit) const {
    for (const auto& [id, entry] : objects_) {
      if (auto* object = dynamic_cast<T*>(entry.object.get())) visit(*object);
    }
  }

 private:
  struct Entry {
    std::unique_ptr<Object> object;
    const void* pointer;
    std::string_view kind;
  };

  Object* object_with(uint32_t id) const;
  Object* object_at(const void* pointer) const;
  Entry extract(uint32_t id);
  static void dispose(Entry entry);
  void destroy(Object& object, std::string_view name);
  std::string users_of(const Object& object) const;
  static void note_device_of(const Object& object);
  static void check_own_context(const Object& object, const ibv_context* named, std::string_view name);
  static void check_same_file(const Object& object, const Context& context, std::string_view name);

  uint32_t last_id_ = 0;
  std::map<uint32_t, Entry> objects_;
  std::unordered_map<const void*, uint32_t> ids_;
};

}  // namespace uroce::verbs
