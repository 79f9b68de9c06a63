#include "tensor/state.h"

#include "base/error.h"
#include "base/id_table.h"
#include "base/numbers.h"
#include "base/text.h"

namespace shardkeep {

uint32_t State::add_layout(std::string_view name, Spec spec, Sharding sharding,
                           const Dims& local_shape, const Dims& local_strides) {
  LocalLayout layout{std::move(spec), std::move(sharding), {}};
  try {
    if (layout.spec.scope == Scope::kPerRank && !std::holds_alternative<Whole>(layout.sharding)) {
      fail(Fault::kInvalid, "a sharded tensor cannot be in a PerRank; give its local tensor");
    }
    layout.local_regions =
        local_regions_of(layout.sharding, layout.spec.shape, rank_, local_shape, local_strides);
  } catch (const Error& error) {
    fail(error.fault(), "{}: {}", quote(name), error.what());
  }
  return adopt_layout(std::move(layout));
}

uint32_t State::adopt_layout(LocalLayout layout) {
  // Shards of a buffer are parts of one tensor, like those of any other.
  if (!std::holds_alternative<Whole>(layout.sharding)) layout.spec.scope = Scope::kShared;
  layouts_.push_back(std::move(layout));
  return static_cast<uint32_t>(layouts_.size() - 1);
}

uint32_t State::add_layout(const Spec& spec) {
  return add_layout("", spec, Whole{}, spec.shape, dense_strides(spec.shape, size_of(spec.dtype)));
}

void State::add_tensor(std::string name, uint32_t layout, void* data, bool is_frozen,
                       bool is_deferrable) {
  if (data == nullptr && !layouts_.at(layout).local_regions.empty()) {
    fail(Fault::kInvalid, "{} has no memory behind it; was its storage freed?", quote(name));
  }
  entries_.push_back({std::move(name), layout, LiveEntry::kUntied, is_frozen, is_deferrable,
                      static_cast<std::byte*>(data)});
}

void State::add_tensors_of(const State& other, size_t first) {
  constexpr uint32_t kUnseen = UINT32_MAX;
  std::vector<uint32_t> own_layouts(other.layouts_.size(), kUnseen);
  const auto added = entries_.insert(
      entries_.end(), other.entries_.begin() + static_cast<ptrdiff_t>(first), other.entries_.end());
  for (LiveEntry& entry : std::span(added, entries_.end())) {
    uint32_t& layout = own_layouts[entry.layout];
    if (layout == kUnseen) layout = adopt_layout(other.layouts_[entry.layout]);
    entry.layout = layout;
  }
}

void State::mark(std::span<const std::string_view> names, bool LiveEntry::* flag) {
  if (names.empty()) return;
  IdTable table(names.size());
  for (uint32_t id = 0; id < names.size(); ++id)
    table.insert(hash_of(names[id]), id, [](uint32_t) { return false; });
  for (LiveEntry& entry : entries_) {
    const auto same = [&](uint32_t id) { return names[id] == entry.name; };
    if (table.find(hash_of(entry.name), same)) entry.*flag = true;
  }
}

void State::freeze(std::span<const std::string_view> names) { mark(names, &LiveEntry::is_frozen); }

void State::set_deferrable(std::span<const std::string_view> names) {
  mark(names, &LiveEntry::is_deferrable);
}

void State::mark_last_as_future() {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): any address will do that no other tensor has.
  entries_.back().data = reinterpret_cast<std::byte*>(kDeviceAddresses - entries_.size());
}

void State::add_value(std::span<const std::string> names, uint32_t layout, std::string json) {
  if (names.empty()) return;
  const auto first = static_cast<int32_t>(entries_.size());
  entries_.push_back(
      {names[0], layout, LiveEntry::kUntied, false, false, nullptr, std::move(json)});
  for (const std::string& name : names.subspan(1)) add_alias(name, first);
}

void State::add_alias(std::string name, int32_t owner) {
  const uint32_t layout = entries_.at(static_cast<size_t>(owner)).layout;
  entries_.push_back({std::move(name), layout, owner, false, false, nullptr, {}});
}

void State::finish() {
  IdTable by_name(entries_.size());
  IdTable by_memory(entries_.size());
  for (uint32_t id = 0; id < entries_.size(); ++id) {
    LiveEntry& entry = entries_[id];
    const auto same_name = [&](uint32_t other) { return entries_[other].name == entry.name; };
    if (by_name.insert(hash_of(entry.name), id, same_name) != id) {
      fail(Fault::kInvalid, "two entries of the state have the name {}", quote(entry.name));
    }
    if (entry.data == nullptr) continue;
    const uint32_t first =
        by_memory.insert(mix(reinterpret_cast<uintptr_t>(entry.data), 0), id, [&](uint32_t other) {
          return entries_[other].data == entry.data &&
                 layout_of(entries_[other]) == layout_of(entry);
        });
    if (first == id) continue;
    entry.tied_to = static_cast<int32_t>(first);
    entry.layout = entries_[first].layout;
    entry.is_frozen = entries_[first].is_frozen;
    entries_[first].is_deferrable = entries_[first].is_deferrable && entry.is_deferrable;
  }
}

const std::string& State::json_of(const LiveEntry& entry) const {
  return entry.tied_to == LiveEntry::kUntied ? entry.json
                                             : entries_[static_cast<size_t>(entry.tied_to)].json;
}

const LocalRegion& State::local_region_with(const LiveEntry& entry, const Region& region) const {
  for (const LocalRegion& local : layout_of(entry).local_regions) {
    const Region& held = local.region;
    if (held.begin <= region.begin && region.end <= held.end && held.box == region.box) {
      return local;
    }
  }
  fail(Fault::kInvalid, "rank {} does not hold {} of {}", rank_, to_string(region.box),
       quote(entry.name));
}

StridedView State::view_of(const LiveEntry& entry, const LocalRegion& local, const Box& box) const {
  const int64_t offset = offset_of(box.offset, local.region.box.offset, local.strides);
  return {entry.data + (local.offset + offset), box.shape, local.strides,
          size_of(layout_of(entry).spec.dtype)};
}

}  // namespace shardkeep
