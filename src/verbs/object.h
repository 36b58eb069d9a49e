// What all verbs objects have in common: a context, a handle, and dependants.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/system.h"
#include "diag/call_site.h"

namespace uroce::verbs {

class Context;

class Object : Immovable {
 public:
  explicit Object(Context& context);
  virtual ~Object() = default;

  Context& owner() const { return owner_; }
  uint32_t id() const { return id_; }  // Rises with each object; also its handle.
  uint32_t users() const { return users_; }

  virtual bool uses(const Object& /*other*/) const { return false; }
  template <class... Uses>
  bool is_among(const Uses&... held) const {
    return ((held.get() == this) || ...);
  }
  // What an explanation calls it by, after its kind.
  virtual std::string label() const;

  // For diag::CallSite::of. Null unless sites are kept.
  const void* created_at() const { return created_at_; }
  bool made_by_library = false;  // And so no leak of the program's.

  // The first half of destroying it: refuses if that cannot be done, else stops all activity.
  virtual void retire() {}
  // Of events that the program has read but not acknowledged.
  virtual int32_t events_owed() const { return 0; }

 private:
  template <class T>
  friend class Use;

  Context& owner_;
  uint32_t id_;
  uint32_t users_ = 0;
  const void* created_at_ = diag::CallSite::keep(nullptr);
};

// Keeps an object from being destroyed.
template <class T>
class Use {
 public:
  Use() = default;
  explicit Use(T* object) : object_(object) {
    if (object_ != nullptr) ++object_->users_;
  }
  Use(Use&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
  Use& operator=(Use&& other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Use() {
    if (object_ != nullptr) --object_->users_;
  }

  T* get() const { return object_; }
  T* operator->() const { return object_; }
  explicit operator bool() const { return object_ != nullptr; }

 private:
  T* object_ = nullptr;
};

}  // namespace uroce::verbs
