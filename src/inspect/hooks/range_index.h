// Ranges of addresses that may overlap, each in one of several address spaces. Ranges of like size share a tree, so a
// search looks back only as far as the longest in that tree could reach.
#pragma once

#include <array>
#include <bit>
#include <map>

#include "mem/areas.h"

namespace uroce::inspect {

constexpr bool overlap(mem::Range first, mem::Range second) { return !first.within(second).empty(); }

template <class Value>
class RangeIndex {
  struct Entry {
    uint64_t end;
    Value value;
  };
  using Tree = std::multimap<std::pair<uint64_t, uint64_t>, Entry>;

 public:
  using Node = typename Tree::node_type;
  using Place = typename Tree::iterator;

  // Only this and the end of a Node use the heap, so the rest may run under a lock that an allocator's caller takes.
  static Node make(uint64_t space, mem::Range range, Value value) {
    Tree tree;
    return tree.extract(tree.emplace(std::pair{space, range.begin}, Entry{range.end, value}));
  }
  Place insert(Node node) {
    const size_t order = order_of(node.mapped().end - node.key().second);
    orders_ |= uint64_t{1} << order;
    return trees_[order].insert(std::move(node));
  }
  Node extract(Place place) {
    const size_t order = order_of(place->second.end - place->first.second);
    if (trees_[order].size() == 1) orders_ &= ~(uint64_t{1} << order);
    return trees_[order].extract(place);
  }

  template <class Callback>
  void for_each_overlapping(uint64_t space, mem::Range range, Callback visit) const {
    for (uint64_t orders = range.empty() ? 0 : orders_; orders != 0; orders &= orders - 1) {
      const size_t order = std::countr_zero(orders);
      const uint64_t reach = std::min(range.begin, (uint64_t{2} << order) - 1);
      const Tree& tree = trees_[order];
      for (auto next = tree.lower_bound({space, range.begin - reach});
           next != tree.end() && next->first < std::pair{space, range.end}; ++next) {
        if (next->second.end > range.begin) visit(next->second.value);
      }
    }
  }

 private:
  static size_t order_of(uint64_t size) { return std::bit_width(size | 1) - 1; }

  std::array<Tree, 64> trees_;
  uint64_t orders_ = 0;
};

}  // namespace uroce::inspect
