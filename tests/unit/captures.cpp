// tests/wire/captures holds traffic of Linux's rxe.
#include <gtest/gtest.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <random>

#include "proto/cm_message.h"
#include "proto/icrc.h"
#include "proto/packet.h"
#include "proto/pcap.h"

namespace uroce::proto {
namespace {

using Bytes = std::vector<std::byte>;

std::vector<Bytes> all_frames() {
  std::vector<Bytes> frames;
  for (const auto& entry : std::filesystem::directory_iterator{CAPTURES}) {
    std::ifstream file{entry.path(), std::ios::binary};
    file.ignore(sizeof(PcapFileHeader));
    for (PcapRecordHeader record{}; file.read(reinterpret_cast<char*>(&record), sizeof record);) {
      file.read(reinterpret_cast<char*>(frames.emplace_back(record.stored_bytes).data()), record.stored_bytes);
    }
  }
  return frames;
}

TEST(Captures, EachFrameParsesPassesItsIcrcAndEncodesToTheSameBytes) {
  const auto frames = all_frames();
  ASSERT_GT(frames.size(), 100U);
  for (const Bytes& original : frames) {
    const Frame frame = parse_frame(original).value();
    EXPECT_TRUE(is_sealed(frame.envelope, frame.packet));
    const Packet packet = parse(frame.packet.first(frame.packet.size() - kIcrcBytes)).value();
    const PacketInfo& info = packet.info();
    EXPECT_EQ(opcode_for(service_of(packet.opcode), info.kind, info.position, info.headers), packet.opcode);

    Bytes again(kMostFrameHeaderBytes + kMostPacketBytes);
    const size_t size = packet_bytes(info, packet.payload.size());
    std::byte* start = write_frame_header(frame.link, frame.envelope, size, again.data());
    std::ranges::copy(packet.payload, encode(packet, packet.payload.size(), start));
    seal(frame.envelope, {start, size});
    again.resize(start + size - again.data());
    EXPECT_EQ(again, original) << info.name;
  }
}

TEST(Captures, TheIcrcGivesTheIpIdAndStillFindsEachFlippedBit) {
  std::mt19937 random{1};
  for (const Bytes& original : all_frames()) {
    const Frame frame = parse_frame(original).value();
    Envelope guessed = frame.envelope;
    if (guessed.header.travels_in_ipv4()) guessed.ip_id = random();
    EXPECT_TRUE(is_sealed_with_some_id(guessed, frame.packet));
    EXPECT_EQ(guessed.ip_id, frame.envelope.ip_id);
    Bytes spoiled{frame.packet.begin(), frame.packet.end()};
    spoiled[5 + random() % (spoiled.size() - 5)] ^= std::byte{1} << random() % 8;  // Byte 4 is not covered.
    EXPECT_FALSE(is_sealed_with_some_id(guessed, spoiled));
  }
}

TEST(Captures, AFrameCutShortIsRefused) {
  for (const Bytes& original : all_frames()) {
    for (size_t size = 0; size < original.size(); size += 7) EXPECT_FALSE(parse_frame(std::span{original}.first(size)));
    const Frame frame = parse_frame(original).value();
    const size_t headers = kPackets.at(static_cast<size_t>(frame.packet[0])).payload_offset();
    for (size_t size = 0; size < headers; ++size) EXPECT_FALSE(parse(frame.packet.first(size)));
  }
}

TEST(Captures, EachCmMessageEncodesToTheSameBytes) {
  std::set<CmKind> kinds;
  for (const Bytes& original : all_frames()) {
    const Frame frame = parse_frame(original).value();
    const Packet packet = parse(frame.packet.first(frame.packet.size() - kIcrcBytes)).value();
    if (packet.destination != kQp1) continue;
    const CmMessage message = parse_cm(packet).value();
    kinds.insert(message.kind);
    EXPECT_TRUE(std::ranges::equal(encode(message), packet.payload)) << name_of(message.kind);
    if (!message.is_request()) continue;
    EXPECT_EQ(read_ip_header(message).value().source, frame.envelope.header.source);
    EXPECT_EQ(read_ip_header(message).value().destination, frame.envelope.header.destination);
  }
  EXPECT_EQ(kinds.size(), 8U);  // All but MRA.
}

}  // namespace
}  // namespace uroce::proto
