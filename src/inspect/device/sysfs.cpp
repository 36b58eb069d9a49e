#include "inspect/device/sysfs.h"

#include <fmt/format.h>

#include <filesystem>
#include <functional>
#include <map>

#include "inspect/device/port_counters.h"
#include "verbs/attributes.h"
#include "verbs/process.h"

namespace uroce::verbs {
namespace {

using Kind = SysfsEntry::Kind;

// Children are made only when visited, so 254 ports cost no more than one.
struct Node {
  using Children = std::map<std::string, std::function<Node()>>;
  Kind kind;
  std::string text;
  Children children;
};

Node directory(Node::Children children) { return {Kind::kDirectory, {}, std::move(children)}; }

template <class Value>
std::function<Node()> file(const Value& value) {
  return [text = fmt::format("{}\n", value)] { return Node{Kind::kFile, text, {}}; };
}

std::function<Node()> numbered(uint32_t first, uint32_t count, const std::function<Node(uint32_t)>& make) {
  return [=] {
    Node::Children children;
    for (uint32_t number = first; number < first + count; ++number)
      children[std::to_string(number)] = [=] { return make(number); };
    return directory(std::move(children));
  };
}

std::string in_hex_groups(std::span<const uint8_t> bytes) {
  std::string text;
  for (size_t i = 0; i < bytes.size(); i += 2)
    text += fmt::format("{}{:02x}{:02x}", i == 0 ? "" : ":", bytes[i], bytes[i + 1]);
  return text;
}

// Of this process, over all of its ports.
Node wire_counters() {
  diag::Counters counters;
  if (Runtime* runtime = current_runtime()) {
    counters.add(runtime->wire().counters());
    for (const auto& [port, traffic] : runtime->qp_counters().by_port()) counters.add(traffic);
  }
  Node::Children files;
  for (auto index = static_cast<size_t>(diag::Counter::kResent); index < diag::kCounterNames.size(); ++index)
    files[std::string{diag::kCounterNames[index]}] = file(counters.of(static_cast<diag::Counter>(index)));
  return directory(std::move(files));
}

// Only reading a file asks the other processes.
Node standard_counters(Endpoint port) {
  Node::Children files;
  for (const std::string& name : port_counter_names())
    files[name] = [port, name] { return file(port_counters(port).at(name))(); };
  return directory(std::move(files));
}

Node port_node(const Device& device, uint32_t port) {
  const uint32_t gids = device.profile().gid_tbl_len;
  const auto of_filled_gids = [&device, port, gids](const std::function<std::string(const GidEntry&)>& text) {
    return numbered(0, gids, [&device, port, text](uint32_t index) {
      const auto entry = device.gid(port, index);
      return entry ? file(text(*entry))() : Node{Kind::kFile, {}, {}};
    });
  };
  const auto types = of_filled_gids(
      [roce = device.is_roce()](const GidEntry& entry) { return entry.roce_v1 || !roce ? "IB/RoCE v1" : "RoCE v2"; });
  const auto netdevs = of_filled_gids([name = device.netdev_name(port)](const GidEntry&) { return name; });
  const LinkRate rate = link_rate(device.profile());
  return directory({
      {"state", file(device.is_up(port) ? "4: ACTIVE" : "1: DOWN")},
      {"phys_state", file(device.is_up(port) ? "5: LinkUp" : "3: Disabled")},
      {"hw_counters", wire_counters},
      {"counters", [at = Endpoint{device.index(), static_cast<uint8_t>(port)}] { return standard_counters(at); }},
      {"link_layer", file(device.is_infiniband() ? "InfiniBand" : "Ethernet")},
      {"rate", file(fmt::format("{} Gb/sec ({}X {})", rate.hundred_megabits / 10.0, rate.lanes, rate.generation))},
      {"lid", file(fmt::format("{:#x}", device.lid(port)))},
      {"gids", numbered(0, gids,
                        [&device, port](uint32_t index) {
                          return file(in_hex_groups(device.gid(port, index).value_or(GidEntry{}).gid.bytes))();
                        })},
      {"gid_attrs",
       [=] {
         return directory({{"types", types}, {"ndevs", netdevs}});
       }},
      {"pkeys", numbered(0, device.profile().pkey_tbl_len,
                         [&device, port](uint32_t index) {
                           return file(fmt::format("{:#06x}", device.pkey(port, index).raw()))();
                         })},
  });
}

Node device_node(const Device& device) {
  const ibv_device_attr attr = describe_device(device).orig_attr;
  const auto guid = file(in_hex_groups(std::bit_cast<std::array<uint8_t, 8>>(attr.node_guid)));
  Node node = directory({
      {"node_guid", guid},
      {"sys_image_guid", guid},
      {"node_type", file(device.is_iwarp() ? "4: RNIC" : "1: CA")},
      {"node_desc", file("uroce")},
      {"fw_ver", file(std::string_view{attr.fw_ver})},
      {"device",
       [&device] {
         const auto interfaces = [&device] {
           return directory({{device.netdev_name(1), [] { return directory({}); }}});
         };
         return directory({{"numa_node", file(-1)}, {"net", interfaces}});
       }},
      {"ports", numbered(1, attr.phys_port_cnt, [&device](uint32_t port) { return port_node(device, port); })},
  });
  if (!device.profile().board_id.empty()) node.children["board_id"] = file(device.profile().board_id);
  return node;
}

std::map<std::string, Node> roots() {
  std::map<std::string, Node> roots;
  const auto add = [&](std::string_view root, const char* name, std::function<Node()> make) {
    roots.try_emplace(std::string{root}, directory({})).first->second.children[name] = std::move(make);
  };
  for (const Device& device : devices()) {
    add(kDevPath, device.dev_name, [] { return Node{Kind::kCharacterDevice, {}, {}}; });
    add(kDevicesPath, device.name, [&] { return device_node(device); });
    add(kClassPath, device.name, [&] {
      return Node{Kind::kLink, fmt::format("../../devices/virtual/infiniband/{}", device.name), {}};
    });
    add(kVerbsClassPath, device.dev_name, [&] { return directory({{"ibdev", file(std::string_view{device.name})}}); });
  }
  return roots;
}

}  // namespace

std::optional<SysfsEntry> find_in_sysfs(const std::string& path, bool follow) {
  namespace fs = std::filesystem;
  for (auto& [root, top] : roots()) {
    const fs::path below = fs::path{path}.lexically_normal().lexically_relative(root);
    if (below.empty() || *below.begin() == "..") continue;
    fs::path reached = root;
    Node node = std::move(top);
    for (auto part = below.begin(); part != below.end(); ++part) {
      if (part->empty() || *part == ".") continue;
      const auto child = node.children.find(*part);
      if (child == node.children.end()) return std::nullopt;
      node = child->second();
      if (node.kind == Kind::kLink && (follow || std::next(part) != below.end())) {
        return find_in_sysfs(reached / node.text / below.lexically_relative(*part), follow);
      }
      reached /= *part;
    }
    SysfsEntry entry{node.kind, reached, node.text, {}};
    for (const auto& child : node.children) entry.children.push_back(child.first);
    return entry;
  }
  return std::nullopt;
}

}  // namespace uroce::verbs
