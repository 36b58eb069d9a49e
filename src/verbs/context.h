// An open device.
#pragma once

#include "verbs/device.h"
#include "verbs/event_queue.h"
#include "verbs/runtime.h"

namespace uroce::verbs {

class Context final : public verbs_context, Immovable {
 public:
  // These need the control lock. `operations` holds the function tables that verbs.h calls through.
  static Context& open(Device& device, const verbs_context& operations);
  static Context& import(int cmd_fd, const verbs_context& operations);
  static Context& find(const ibv_context* pointer);
  // Once the last context of a file is closed, all of their objects are destroyed. The runtime goes with the last of
  // all.
  void close();

  static void raise_port_event(const Device& device, uint8_t port, ibv_event_type type);

  static Context& of(ibv_context* pointer) { return *static_cast<Context*>(verbs_get_ctx(pointer)); }

  Runtime& runtime() const { return *runtime_; }
  engine::Engine& engine() const { return runtime_->engine(); }
  Registry& objects() const { return runtime_->objects(); }
  Device& device() const { return device_; }
  const Profile& profile() const { return device_.profile(); }
  EventQueue<ibv_async_event>& events() { return *events_; }

  bool is_closed() const { return closed_; }
  bool opened_by_library = false;
  // An imported context shares its file, and so its objects, with the original.
  mem::FileId file() const { return file_; }

  Context(Device& device, Fd command, const verbs_context& operations);

 private:
  void adopt();

  Runtime* runtime_ = nullptr;
  Device& device_;
  Fd command_;
  mem::FileId file_;
  std::unique_ptr<EventQueue<ibv_async_event>> events_;
  uint32_t never_acknowledged_ = 0;  // Nothing waits for port events.
  EventDebt port_events_{never_acknowledged_};
  bool closed_ = false;
};

void check_flags(uint64_t flags, uint64_t known, const char* field);
// For flags that verbs defines and this device may not offer.
void check_supported(uint64_t flags, uint64_t supported, const char* field);
void check_offered(const Profile& profile, OptionalVerb verb);

}  // namespace uroce::verbs
