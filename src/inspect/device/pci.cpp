#include "inspect/device/pci.h"

#include <linux/pci_regs.h>

#include <fstream>

namespace uroce::verbs {
namespace {

struct PciIdentity {
  uint32_t vendor, device, class_code;
  uint8_t express_type;
  std::string_view driver;
};

// The bridges are those that QEMU emulates, for which no program has special cases.
constexpr uint32_t kBridgeClass = 0x06'04'00;
constexpr PciIdentity kRootPort{0x1b36, 0x000c, kBridgeClass, PCI_EXP_TYPE_ROOT_PORT, "pcieport"};
constexpr PciIdentity kUpstreamPort{0x104c, 0x8232, kBridgeClass, PCI_EXP_TYPE_UPSTREAM, "pcieport"};
constexpr PciIdentity kDownstreamPort{0x104c, 0x8233, kBridgeClass, PCI_EXP_TYPE_DOWNSTREAM, "pcieport"};

struct PciBus {
  std::filesystem::path bridge;  // The folder that holds the bus's functions.
  unsigned number;
  int numa_node;
};

// A node that the machine lacks has no CPUs.
FileNode cpus_of_node(int node, bool as_list) {
  return {SysfsEntry::Kind::kFile, [=] {
            const char* name = as_list ? "cpulist" : "cpumap";
            std::ifstream file{fmt::format("/sys/devices/system/node/node{}/{}", node, name)};
            if (std::string text; std::getline(file, text)) return text + '\n';
            const auto count = static_cast<unsigned>(node > 0 ? 0 : sysconf(_SC_NPROCESSORS_CONF));
            if (count == 0) return std::string{as_list ? "\n" : "0\n"};
            if (as_list) return count == 1 ? std::string{"0\n"} : fmt::format("0-{}\n", count - 1);
            std::string mask = fmt::format("{:x}", ~0U >> (31 - (count - 1) % 32));
            for (unsigned word = 0; word < (count - 1) / 32; ++word) mask += ",ffffffff";
            return mask + '\n';
          }};
}

class PciHierarchy {
 public:
  PciHierarchy(FileTree& tree, const Profile& profile, size_t cards) : tree_(tree), profile_(profile), cards_(cards) {
    // By NUMA node, then by switch. Switch 0 stands for none.
    std::map<int, std::map<int, std::vector<size_t>>> places;
    for (size_t card = 0; card < cards; ++card)
      places[of_card(profile.numa_node, card)][of_card(profile.pci_switch, card)].push_back(card);
    for (const auto& [node, switches] : places) add_root_complex(node, switches);
  }

  const std::vector<std::filesystem::path>& cards() const { return cards_; }

 private:
  static int of_card(const std::vector<int>& values, size_t card) { return values.at(card % values.size()); }

  std::string name_of(unsigned bus) const { return fmt::format("{:04x}:{:02x}", profile_.pci_domain, bus); }

  void add_root_complex(int node, const std::map<int, std::vector<size_t>>& switches) {
    const PciBus root = add_bus("/sys/devices/pci" + name_of(next_bus_), node);
    unsigned slot = 0;
    for (const auto& [number, cards] : switches) {
      if (number == 0) {
        for (const size_t card : cards) add_card(card, add_bridge(root, ++slot, kRootPort, 1));
        continue;
      }
      const PciBus link = add_bridge(root, ++slot, kRootPort, 2 + cards.size());
      const PciBus inside = add_bridge(link, 0, kUpstreamPort, 1 + cards.size());
      for (unsigned port = 0; port < cards.size(); ++port)
        add_card(cards[port], add_bridge(inside, port, kDownstreamPort, 1));
    }
  }

  PciBus add_bus(const std::filesystem::path& bridge, int node) {
    tree_.add_listed(bridge / "pci_bus" / name_of(next_bus_), FileNode::folder([=] {
                       return FileNode::Children{{"cpuaffinity", cpus_of_node(node, false)},
                                                 {"cpulistaffinity", cpus_of_node(node, true)},
                                                 {"device", FileNode::link(bridge)},
                                                 {"subsystem", FileNode::link("/sys/class/pci_bus")}};
                     }),
                     "/sys/class/pci_bus");
    return {bridge, next_bus_++, node};
  }

  PciBus add_bridge(const PciBus& bus, unsigned slot, const PciIdentity& identity, size_t buses_below) {
    const auto last = static_cast<unsigned>(next_bus_ + buses_below - 1);
    return add_bus(add_function(bus, slot, identity, bus.number | next_bus_ << 8 | last << 16), bus.numa_node);
  }

  void add_card(size_t card, const PciBus& bus) {
    const uint32_t vendor = profile_.pci_vendor_id != 0 ? profile_.pci_vendor_id : profile_.vendor_id;
    const PciIdentity identity{vendor & 0xffff, profile_.vendor_part_id & 0xffff, profile_.pci_class,
                               PCI_EXP_TYPE_ENDPOINT, profile_.pci_driver};
    cards_[card] = add_function(bus, 0, identity, 0);
  }

  // `bus_numbers` is a bridge's register of that name.
  std::filesystem::path add_function(const PciBus& bus, unsigned slot, const PciIdentity& identity,
                                     uint32_t bus_numbers) {
    const std::string address = fmt::format("{}:{:02x}.0", name_of(bus.number), slot);
    std::filesystem::path path = bus.bridge / address;
    const auto files = [&profile = profile_, address, identity, bus_numbers, node = bus.numa_node] {
      return function_files(profile, address, identity, bus_numbers, node);
    };
    tree_.add_listed(path, FileNode::folder(files), "/sys/bus/pci/devices");
    tree_.add(driver_folder(identity) / address, FileNode::link(path));
    return path;
  }

  static std::filesystem::path driver_folder(const PciIdentity& identity) {
    return std::filesystem::path{"/sys/bus/pci/drivers"} / identity.driver;
  }

  // hwloc and lspci take a bridge's buses and a link's speed from here.
  static std::string config_space(const Profile& profile, const PciIdentity& identity, uint32_t bus_numbers) {
    constexpr size_t kExpress = 0x40;
    std::string bytes(PCI_CFG_SPACE_SIZE, '\0');
    const auto put = [&](size_t offset, uint32_t value) {
      for (; value != 0; value >>= 8) bytes.at(offset++) = static_cast<char>(value);
    };
    put(PCI_VENDOR_ID, identity.vendor | identity.device << 16);
    put(PCI_COMMAND, PCI_COMMAND_MEMORY | PCI_COMMAND_MASTER | PCI_STATUS_CAP_LIST << 16);
    put(PCI_CLASS_PROG, identity.class_code);
    if (identity.class_code == kBridgeClass) {
      put(PCI_HEADER_TYPE, PCI_HEADER_TYPE_BRIDGE);
      put(PCI_PRIMARY_BUS, bus_numbers);
    } else {
      put(PCI_SUBSYSTEM_VENDOR_ID, identity.vendor);
    }
    put(PCI_CAPABILITY_LIST, kExpress);
    put(kExpress, PCI_CAP_ID_EXP);
    put(kExpress + PCI_EXP_FLAGS, 2U | identity.express_type << 4U);
    for (const size_t link : {PCI_EXP_LNKCAP, PCI_EXP_LNKSTA})
      put(kExpress + link, profile.pci_generation | profile.pci_lanes << PCI_EXP_LNKSTA_NLW_SHIFT);
    return bytes;
  }

  static FileNode::Children function_files(const Profile& profile, const std::string& address, const PciIdentity& id,
                                           uint32_t bus_numbers, int node) {
    constexpr std::array kSpeeds{"2.5", "5.0", "8.0", "16.0", "32.0", "64.0"};
    constexpr unsigned kResources = 7;
    const auto hex = [](uint32_t value, int digits) { return FileNode::line(fmt::format("0x{:0{}x}", value, digits)); };
    const FileNode speed = FileNode::line(fmt::format("{} GT/s PCIe", kSpeeds.at(profile.pci_generation - 1)));
    const uint32_t subsystem_vendor = id.class_code == kBridgeClass ? 0 : id.vendor;
    const std::string alias =
        fmt::format("pci:v{:08X}d{:08X}sv{:08X}sd00000000bc{:02X}sc{:02X}i{:02X}", id.vendor, id.device,
                    subsystem_vendor, id.class_code >> 16, id.class_code >> 8 & 0xff, id.class_code & 0xff);
    std::string resources;
    for (unsigned index = 0; index < kResources; ++index)
      resources += fmt::format("{0:#018x} {0:#018x} {0:#018x}\n", 0);
    return {
        {"class", hex(id.class_code, 6)},
        {"config", FileNode::bytes(config_space(profile, id, bus_numbers))},
        {"current_link_speed", speed},
        {"current_link_width", FileNode::line(profile.pci_lanes)},
        {"device", hex(id.device, 4)},
        {"driver", FileNode::link(driver_folder(id))},
        {"enable", FileNode::line(1)},
        {"irq", FileNode::line(0)},
        {"local_cpulist", cpus_of_node(node, true)},
        {"local_cpus", cpus_of_node(node, false)},
        {"max_link_speed", speed},
        {"max_link_width", FileNode::line(profile.pci_lanes)},
        {"modalias", FileNode::line(alias)},
        {"numa_node", FileNode::line(node)},
        {"resource", FileNode::bytes(resources)},
        {"revision", hex(0, 2)},
        {"subsystem", FileNode::link("/sys/bus/pci")},
        {"subsystem_device", hex(0, 4)},
        {"subsystem_vendor", hex(subsystem_vendor, 4)},
        {"uevent",
         FileNode::line(fmt::format("DRIVER={}\nPCI_CLASS={:04X}\nPCI_ID={:04X}:{:04X}\nPCI_SUBSYS_ID={:04X}:0000\n"
                                    "PCI_SLOT_NAME={}\nMODALIAS={}",
                                    id.driver, id.class_code, id.vendor, id.device, subsystem_vendor, address, alias))},
        {"vendor", hex(id.vendor, 4)},
    };
  }

  FileTree& tree_;
  const Profile& profile_;
  std::vector<std::filesystem::path> cards_;
  unsigned next_bus_ = 0;
};

}  // namespace

std::vector<std::filesystem::path> add_pci_hierarchy(FileTree& tree, const Profile& profile, size_t cards) {
  return PciHierarchy{tree, profile, cards}.cards();
}

}  // namespace uroce::verbs
