// Memory regions.
#pragma once

#include "verbs/device_memory.h"
#include "verbs/domains.h"
#include "verbs/pin.h"

namespace uroce::verbs {

class Mr final : public Object, public ibv_mr {
 public:
  using Public = ibv_mr;
  static constexpr std::string_view kName = "region";

  struct HostMemory {
    uint64_t address;
    uint64_t length;
    uint64_t iova;
    uint32_t access;
  };
  struct OnDevice {
    ibv_dm* memory;
    uint64_t offset;
    uint64_t length;
    uint32_t access;
  };
  struct DmaBuf {
    int fd;
    uint64_t offset;
    uint64_t length;
    uint64_t iova;
    uint32_t access;
  };
  struct Null {};

  Mr(Context& context, ibv_pd* domain, const HostMemory& memory);
  Mr(Context& context, ibv_pd* domain, const OnDevice& memory);
  Mr(Context& context, ibv_pd* domain, const DmaBuf& memory);
  Mr(Context& context, ibv_pd* domain, Null);
  ~Mr() override;

  PdId protection() const { return pd_->protection(); }
  uint64_t shared_bytes() const { return pin_ ? std::min<uint64_t>(pin_->mappable_bytes(), length) : 0; }

  void retire() override;
  // Keeps the keys. If it is refused, nothing has changed.
  void reregister(int flags, ibv_pd* domain, const HostMemory& wanted);
  bool uses(const Object& other) const override { return other.is_among(pd_, device_memory_); }
  std::string label() const override { return fmt::format("with lkey {:#x}", lkey); }

 private:
  // What a card would pin, held against --memlock.
  class Locked : uroce::Immovable {
   public:
    Locked(Runtime& runtime, const HostMemory& memory);
    ~Locked() { total_ -= bytes_; }

   private:
    uint64_t& total_;
    uint64_t bytes_;
  };

  Mr(Context& context, ibv_pd* domain, engine::KeyKind kind);
  void grant(const HostMemory& memory, std::unique_ptr<Pin> pin);
  void withdraw(std::string_view call);

  Use<Pd> pd_;
  Quota quota_;
  engine::KeyKind kind_;
  uint32_t key_;
  bool plain_ = false;
  HostMemory memory_{};
  Use<DeviceMemory> device_memory_;
  Mapping dma_buf_;
  std::unique_ptr<Locked> locked_;
  std::unique_ptr<Pin> pin_;
};

void advise(Context& context, const Pd& pd, ibv_advise_mr_advice advice, uint32_t flags, std::span<const ibv_sge> sges);

}  // namespace uroce::verbs
