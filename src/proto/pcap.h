// The pcap file format, with Ethernet frames and nanosecond times.
#pragma once

#include <cstdint>

namespace uroce::proto {

struct PcapFileHeader {
  uint32_t magic = 0xa1b2'3c4d;
  uint16_t major = 2;
  uint16_t minor = 4;
  uint32_t zone = 0;
  uint32_t accuracy = 0;
  uint32_t longest_frame = 65535;
  uint32_t link_type = 1;
};

struct PcapRecordHeader {
  uint32_t seconds;
  uint32_t fraction;
  uint32_t stored_bytes;
  uint32_t frame_bytes;
};

}  // namespace uroce::proto
