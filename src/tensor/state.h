// A rank's live state: names, and the memory or the JSON text behind each.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "tensor/device.h"
#include "tensor/sharding.h"
#include "tensor/spec.h"

namespace shardkeep {

// How a rank holds an entry. Many entries share one layout, so its regions are worked out once.
struct LocalLayout {
  Spec spec;
  Sharding sharding;
  std::vector<LocalRegion> local_regions;

  friend bool operator==(const LocalLayout&, const LocalLayout&) = default;
};

struct LiveEntry {
  static constexpr int32_t kUntied = -1;

  std::string name;
  uint32_t layout = 0;
  int32_t tied_to = kUntied;   // An earlier, untied entry that is the very same tensor or value.
  bool is_frozen = false;      // It is not expected to change. Nothing relies on that.
  bool is_deferrable = false;  // It will not change until the program has waited for the snapshot.
  std::byte* data = nullptr;   // The local tensor's first element.
  std::string json;            // The text of an untied value that is to be saved.
};

// Does not own the tensors' memory, which must outlive the save or load that is given the state.
class State {
 public:
  explicit State(int rank) : rank_(rank) {}

  // Fails, naming `name`, if the local tensor is not what the sharding says. Strides are in bytes.
  uint32_t add_layout(std::string_view name, Spec spec, Sharding sharding, const Dims& local_shape,
                      const Dims& local_strides);
  // Adds the layout of a value, a container, or a dense tensor that this rank holds whole.
  uint32_t add_layout(const Spec& spec);

  // Adds a layout whose `local_regions` the caller has worked out.
  uint32_t adopt_layout(LocalLayout layout);

  // Entries with equal layouts and one `data` are tied. Where the rank holds no element, `data` is
  // never read, and should still be an address that only the same tensor has.
  void add_tensor(std::string name, uint32_t layout, void* data, bool is_frozen = false,
                  bool is_deferrable = false);
  // Adds the entries of an unfinished state from number `first` on, which are all tensors.
  void add_tensors_of(const State& other, size_t first = 0);
  // These two mark entries by name. A tied tensor is deferrable only if all of its names are.
  void freeze(std::span<const std::string_view> names);
  void set_deferrable(std::span<const std::string_view> names);
  // The names of the models. What is under them counts as weights, unless its scope is a buffer's
  // or it is under one of `extras`.
  void set_models(std::vector<std::string> names, std::vector<std::string> extras) {
    models_ = std::move(names);
    extras_ = std::move(extras);
  }
  // For a state that is only planned, never saved: says that the last entry is a tensor that does
  // not exist yet, and so is not tied to the one whose address it borrowed.
  void mark_last_as_future();
  // Needed if any tensor is on a device.
  void set_device(std::shared_ptr<Device> device) { device_ = std::move(device); }
  // Adds one value or container under each of `names`. It is stored once.
  void add_value(std::span<const std::string> names, uint32_t layout, std::string json);

  // Adds another name for the value or container that was added as entry `owner`.
  void add_alias(std::string name, int32_t owner);

  // Finds the ties and refuses a name that is given twice. Call it once, after the last entry.
  void finish();

  int rank() const { return rank_; }
  const std::shared_ptr<Device>& device() const { return device_; }
  const std::vector<std::string>& models() const { return models_; }
  const std::vector<std::string>& extras() const { return extras_; }
  const std::vector<LocalLayout>& layouts() const { return layouts_; }
  const std::vector<LiveEntry>& entries() const { return entries_; }
  const LocalLayout& layout_of(const LiveEntry& entry) const { return layouts_[entry.layout]; }
  const std::string& json_of(const LiveEntry& entry) const;
  // Returns the local region of `entry` that contains `region`.
  const LocalRegion& local_region_with(const LiveEntry& entry, const Region& region) const;
  // Returns where `box`, a part of `local`, lies in memory.
  StridedView view_of(const LiveEntry& entry, const LocalRegion& local, const Box& box) const;

 private:
  void mark(std::span<const std::string_view> names, bool LiveEntry::* flag);

  int rank_;
  std::shared_ptr<Device> device_;
  std::vector<std::string> models_;
  std::vector<std::string> extras_;
  std::vector<LocalLayout> layouts_;
  std::vector<LiveEntry> entries_;
};

}  // namespace shardkeep
