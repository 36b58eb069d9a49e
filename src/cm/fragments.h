// iWARP's private data has an exact length, and can be more than a MAD holds. So its message is sent several times,
// each with another part. The field of ECE's options, which iWARP lacks, has the length and the part's number.
#pragma once

#include <map>
#include <vector>

#include "cm/qp1/qp1.h"

namespace uroce::cm {

// What comes before the program's private data.
size_t header_bytes(proto::CmKind kind);

void state_private_length(proto::CmMessage& message, uint8_t length);
// 0 if none is stated.
uint8_t stated_private_length(const proto::CmMessage& message);

std::vector<proto::CmMessage> fragments_of(const proto::CmMessage& message);

class Reassembly {
 public:
  // The whole message, once this completes it.
  std::optional<proto::CmMessage> add(const proto::CmMessage& fragment, const CmPath& path);

 private:
  struct Partial {
    proto::CmMessage message;
    uint32_t present = 0;  // A bit for each part.
  };
  std::map<std::tuple<std::array<uint8_t, 16>, OtherUser, proto::CommId, proto::CmKind>, Partial> partials_;
};

}  // namespace uroce::cm
