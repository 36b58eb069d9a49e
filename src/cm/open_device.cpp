#include "cm/open_device.h"

#include <fcntl.h>

namespace uroce::cm {
namespace {

// A domain that the program still uses, or has destroyed itself, is left alone.
template <class T>
void destroy_if_unused(verbs::Registry& objects, const typename T::Public* pointer) {
  try {
    if (pointer != nullptr) objects.destroy<T>(pointer);
  } catch (const Refusal&) {
    return;
  }
}

}  // namespace

DefaultDomains::DefaultDomains(verbs::Context& context)
    : context_(context), pd_(context.objects().create<verbs::Pd>(context)) {
  context.objects().find<verbs::Pd>(pd_).made_by_library = true;
}

DefaultDomains::~DefaultDomains() {
  const diag::ReasonKept while_unwinding;
  destroy_if_unused<verbs::Xrcd>(context_.objects(), xrcd_);
  destroy_if_unused<verbs::Pd>(context_.objects(), pd_);
}

ibv_xrcd* DefaultDomains::xrcd() {
  const ibv_xrcd_init_attr attr{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT};
  if (xrcd_ == nullptr) xrcd_ = context_.objects().create<verbs::Xrcd>(context_, attr);
  context_.objects().find<verbs::Xrcd>(xrcd_).made_by_library = true;
  return xrcd_;
}

verbs::Context& shared_context(verbs::Device& device, const verbs_context& operations) {
  static std::array<const ibv_context*, kMaxDevices> opened{};
  const ibv_context*& known = opened.at(device.index());
  if (known == nullptr) {
    verbs::Context& context = verbs::Context::open(device, operations);
    context.opened_by_library = true;
    known = &context.context;
  }
  return verbs::Context::find(known);
}

}  // namespace uroce::cm
