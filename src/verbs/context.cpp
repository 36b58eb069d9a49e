#include "verbs/context.h"

#include <sys/stat.h>

#include "inspect/device/incidents.h"
#include "inspect/fault/injector.h"
#include "verbs/process.h"

namespace uroce::verbs {
namespace {

std::list<Context>& contexts() {
  static auto* const all = new std::list<Context>;
  return *all;
}

mem::FileId file_of(int fd) {
  struct stat status {};
  checked(fstat(fd, &status), "cmd_fd");
  return {status.st_dev, status.st_ino};
}

}  // namespace

Context::Context(Device& device, Fd command, const verbs_context& operations)
    : verbs_context(operations), device_(device), command_(std::move(command)), file_(file_of(command_.get())) {
  sz = sizeof(verbs_context);
  context.device = &device;
  context.cmd_fd = command_.get();
  OwnDescriptors::let_children_inherit(context.cmd_fd);
  context.num_comp_vectors = static_cast<int>(profile().num_comp_vectors);
  context.abi_compat = __VERBS_ABI_IS_EXTENDED;  // NOLINT(performance-no-int-to-ptr)
  adopt();
}

// As on hardware, the child of a fork may create objects on a context that it inherited.
void Context::adopt() {
  events_ = std::make_unique<EventQueue<ibv_async_event>>();
  context.async_fd = events_->descriptor();
  runtime_ = &verbs::runtime();
}

Context& Context::open(Device& device, const verbs_context& operations) {
  if (const Status status = device.check_working(); !status.ok()) throw Refusal{*status.broken};
  device.explain_fallback();
  Context& opened = contexts().emplace_back(device, make_sparse_file("uroce-context", 0), operations);
  if (fault::hooks_enabled()) run_incidents(opened.runtime());  // What is due at once has struck when the call returns.
  return opened;
}

Context& Context::import(int cmd_fd, const verbs_context& operations) {
  const mem::FileId file = file_of(cmd_fd);
  const auto original = std::ranges::find_if(
      contexts(), [&](const Context& other) { return other.file_ == file && !other.runtime_->inherited(); });
  if (original == contexts().end())
    refuse(rule::kUnsupported, "descriptor {} is no cmd_fd of this process; objects cannot be imported from another",
           cmd_fd);
  check_offered(original->profile(), OptionalVerb::kImportDevice);
  return contexts().emplace_back(original->device_, Fd{cmd_fd}, operations);
}

Context& Context::find(const ibv_context* pointer) {
  const auto found = std::ranges::find_if(
      contexts(), [&](const Context& other) { return &other.context == pointer && !other.closed_; });
  if (found == contexts().end())
    refuse(rule::kStaleObject, "there is no open context at {}", static_cast<const void*>(pointer));
  diag::note_subject(found->device_.index());
  if (found->runtime_->inherited()) {
    found->adopt();
    if (found->runtime_->settings().strict && !found->opened_by_library)
      explain(reject(rule::kForkedUse, "its queues and events are the parent's too"), "a context is used after a fork");
  }
  return *found;
}

void Context::raise_port_event(const Device& device, uint8_t port, ibv_event_type type) {
  for (Context& context : contexts()) {
    if (&context.device_ == &device && !context.closed_ && !context.runtime_->inherited())
      context.events_->push({{.port_num = port}, type}, context.port_events_);
  }
}

void Context::close() {
  closed_ = true;
  const auto same_file = [file = file_](const Context& other) { return other.file_ == file; };
  if (std::ranges::any_of(contexts(), [&](const Context& other) { return same_file(other) && !other.closed_; })) return;
  runtime_->groups().detach_all(file_);
  const auto is_ours = [&](const Object& object) { return same_file(object.owner()); };
  if (runtime_->settings().strict) objects().report_leaks(is_ours, "the device is being closed");
  objects().destroy_all(is_ours);
  contexts().remove_if(same_file);
  if (std::ranges::all_of(contexts(), [](const Context& other) { return other.runtime_->inherited(); }))
    release_runtime();
}

void check_flags(uint64_t flags, uint64_t known, const char* field) {
  if ((flags & ~known) != 0) refuse(rule::kUnknownFlag, "{} has the unknown bits {:#x}", field, flags & ~known);
}

void check_supported(uint64_t flags, uint64_t supported, const char* field) {
  if ((flags & ~supported) != 0)
    refuse(rule::kUnsupported, "this device does not offer bits {:#x} of {}", flags & ~supported, field);
}

void check_offered(const Profile& profile, OptionalVerb verb) {
  if (!profile.offers(verb))
    refuse(rule::kUnsupported, "the {} profile does not have it among its optional_verbs",
           std::string_view{profile.name});
}

}  // namespace uroce::verbs
