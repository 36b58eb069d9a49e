#include "inspect/device/sysfs.h"

#include "inspect/device/file_tree.h"
#include "inspect/device/pci.h"
#include "inspect/device/port_counters.h"
#include "verbs/attributes.h"
#include "verbs/process.h"

namespace uroce::verbs {
namespace {

using Files = FileNode::Children;

FileNode numbered(uint32_t first, uint32_t count, const std::function<FileNode(uint32_t)>& make) {
  return FileNode::folder([=] {
    Files files;
    for (uint32_t number = first; number < first + count; ++number) files[std::to_string(number)] = make(number);
    return files;
  });
}

FileNode in_hex_groups(std::span<const uint8_t> bytes) {
  std::string text;
  for (size_t i = 0; i < bytes.size(); i += 2)
    text += fmt::format("{}{:02x}{:02x}", i == 0 ? "" : ":", bytes[i], bytes[i + 1]);
  return FileNode::line(text);
}

// Of this process, over all of its ports.
Files hardware_counters(const Device& device) {
  diag::Counters counters;
  if (Runtime* runtime = current_runtime()) {
    counters.add(runtime->wire().counters());
    for (const auto& [port, traffic] : runtime->qp_counters().by_port()) counters.add(traffic);
  }
  Files files;
  for (auto index = static_cast<size_t>(diag::Counter::kResent); index < diag::kCounterNames.size(); ++index)
    files[std::string{diag::kCounterNames[index]}] = FileNode::line(counters.of(static_cast<diag::Counter>(index)));
  if (!device.is_efa()) return files;
  using enum diag::Counter;
  files.merge(Files{{"tx_bytes", FileNode::line(counters.of(kBytesSent) + counters.of(kBytesServed))},
                    {"tx_pkts", FileNode::line(counters.of(kMessagesSent) + counters.of(kFurtherPacketsOfMessages))},
                    {"rx_bytes", FileNode::line(counters.of(kBytesReceived) + counters.of(kBytesFetched))},
                    {"rx_pkts", FileNode::line(counters.of(kPacketsOfMessagesReceived))},
                    {"rx_drops", FileNode::line(counters.of(kMalformed) + counters.of(kBadIcrc) + counters.of(kNoQp))},
                    {"rdma_read_bytes", FileNode::line(counters.of(kBytesFetched))},
                    {"rdma_read_resp_bytes", FileNode::line(counters.of(kBytesServed))},
                    {"retrans_pkts", FileNode::line(counters.of(kResent))}});
  return files;
}

Files standard_counters(Endpoint port) {
  Files files;
  for (const std::string& name : port_counter_names())
    files[name] = {SysfsEntry::Kind::kFile, [port, name] { return fmt::format("{}\n", port_counters(port).at(name)); }};
  return files;
}

// A file for each slot of the GID table.
FileNode per_gid(const Device& device, uint8_t port, const std::function<std::string(const GidEntry&)>& text) {
  return numbered(0, device.profile().gid_tbl_len, [&device, port, text](uint32_t index) {
    return FileNode{SysfsEntry::Kind::kFile, [&device, port, text, index] {
                      const auto entry = device.gid(port, index);
                      return entry ? text(*entry) + '\n' : "";
                    }};
  });
}

Files port_files(const Device& device, uint8_t port) {
  const auto type_of = [&device](const GidEntry& entry) {
    return entry.roce_v1 || !device.is_roce() ? "IB/RoCE v1" : "RoCE v2";
  };
  const auto netdev_of = [&device, port](const GidEntry&) { return device.netdev_name(port); };
  const auto gid_at = [&device, port](uint32_t index) {
    return FileNode{SysfsEntry::Kind::kFile, [&device, port, index] {
                      return in_hex_groups(device.gid(port, index).value_or(GidEntry{}).gid.bytes).text();
                    }};
  };
  const auto pkey_at = [&device, port](uint32_t index) {
    return FileNode::line(fmt::format("{:#06x}", device.pkey(port, index).raw()));
  };
  const ibv_port_attr attr = describe_port(device, port, {});
  const LinkRate rate = link_rate(device.profile());
  return {
      {"cap_mask", FileNode::line(fmt::format("{:#010x}", attr.port_cap_flags))},
      {"counters", FileNode::folder([at = Endpoint{device.index(), port}] { return standard_counters(at); })},
      {"gid_attrs",
       FileNode::folder(Files{{"types", per_gid(device, port, type_of)}, {"ndevs", per_gid(device, port, netdev_of)}})},
      {"gids", numbered(0, device.profile().gid_tbl_len, gid_at)},
      {"hw_counters", FileNode::folder([&device] { return hardware_counters(device); })},
      {"lid", FileNode::line(fmt::format("{:#x}", attr.lid))},
      {"lid_mask_count", FileNode::line(attr.lmc)},
      {"link_layer",
       FileNode::line(device.is_efa() ? "Unspecified" : (device.is_infiniband() ? "InfiniBand" : "Ethernet"))},
      {"phys_state", FileNode::line(device.is_up(port) ? "5: LinkUp" : "3: Disabled")},
      {"pkeys", numbered(0, device.profile().pkey_tbl_len, pkey_at)},
      {"rate",
       FileNode::line(fmt::format("{} Gb/sec ({}X {})", rate.hundred_megabits / 10.0, rate.lanes, rate.generation))},
      {"sm_lid", FileNode::line(fmt::format("{:#x}", attr.sm_lid))},
      {"sm_sl", FileNode::line(attr.sm_sl)},
      {"state", FileNode::line(device.is_up(port) ? "4: ACTIVE" : "1: DOWN")},
  };
}

Files device_files(const Device& device) {
  const Profile& profile = device.profile();
  const ibv_device_attr attr = describe_device(device).orig_attr;
  const FileNode guid = in_hex_groups(std::bit_cast<std::array<uint8_t, 8>>(attr.node_guid));
  const auto port_at = [&device](uint32_t port) {
    return FileNode::folder([&device, port] { return port_files(device, static_cast<uint8_t>(port)); });
  };
  Files files{
      {"board_id", FileNode::line(profile.board_id)},  // Even if empty: without it, node_exporter 1.5 reports nothing.
      {"fw_ver", FileNode::line(std::string_view{attr.fw_ver})},
      {"node_desc", FileNode::line("uroce")},
      {"node_guid", guid},
      {"node_type", FileNode::line(device.is_efa() ? "7: unspecified" : (device.is_iwarp() ? "4: RNIC" : "1: CA"))},
      {"ports", numbered(1, attr.phys_port_cnt, port_at)},
      {"subsystem", FileNode::link(kClassPath)},
      {"sys_image_guid", guid},
      {"uevent", FileNode::line(fmt::format("NAME={}", std::string_view{device.name}))},
  };
  if (!profile.hca_type.empty()) files["hca_type"] = FileNode::line(profile.hca_type);
  if (profile.is_on_pci()) {
    files["hw_rev"] = FileNode::line(fmt::format("{:#x}", attr.hw_ver));
  } else {
    files["parent"] = FileNode::line(device.netdev_name(1));
  }
  return files;
}

// `parent` is a PCI function, or the folder of virtual devices.
void add_device(FileTree& tree, const Device& device, const std::filesystem::path& parent) {
  constexpr unsigned kProviderAbi = 1;
  const std::filesystem::path ibdev = parent / "infiniband" / device.name;
  const std::filesystem::path uverbs = parent / "infiniband_verbs" / device.dev_name;
  tree.add_listed(ibdev, FileNode::folder([&device] { return device_files(device); }), kClassPath);
  // It has no `dev`, the number of its character device, so that a stock libibverbs does not try to open it.
  tree.add_listed(uverbs,
                  FileNode::folder(Files{{"abi_version", FileNode::line(kProviderAbi)},
                                         {"ibdev", FileNode::line(std::string_view{device.name})},
                                         {"subsystem", FileNode::link(kVerbsClassPath)}}),
                  kVerbsClassPath);
  tree.add(std::filesystem::path{"/dev/infiniband"} / device.dev_name, FileNode::character_device());

  const std::filesystem::path hardware = device.profile().is_on_pci() ? parent : ibdev / "device";
  if (device.profile().is_on_pci()) {
    for (const auto& folder : {ibdev, uverbs}) tree.add(folder / "device", FileNode::link(hardware));
  } else {
    tree.add(hardware / "numa_node", FileNode::line(-1));
  }
  if (device.is_efa()) return;  // It has no network interface.
  tree.add(hardware / "net" / device.netdev_name(1),
           FileNode::folder(Files{{"dev_id", FileNode::line("0x0")}, {"dev_port", FileNode::line(0)}}));
}

}  // namespace

SysfsEntry find_in_sysfs(std::string_view path, bool follow) {
  constexpr unsigned kUverbsAbi = 6;
  const Profile& profile = devices().front().profile();
  FileTree tree;
  const auto parents = profile.is_on_pci()
                           ? add_pci_hierarchy(tree, profile, devices().size())
                           : std::vector<std::filesystem::path>(devices().size(), "/sys/devices/virtual");
  for (const Device& device : devices()) add_device(tree, device, parents[device.index()]);
  tree.add(std::filesystem::path{kVerbsClassPath} / "abi_version", FileNode::line(kUverbsAbi));
  // libfabric tells hosts apart by this EC2 instance id. The machine's own is none of a test's business.
  if (profile.is_efa()) {
    tree.add(std::filesystem::path{"/sys/devices/virtual/dmi/id"} / kInstanceIdFile,
             FileNode::line(fmt::format("i-0{:016x}", devices().front().guid())));
  }
  tree.add("/dev/infiniband/rdma_cm", FileNode::character_device());
  return tree.find(path, follow);
}

}  // namespace uroce::verbs
