#include "checkpointer/preallocate.h"

#include "native/index_file.h"

namespace shardkeep {
namespace {

// With room for what the expected state leaves out: values, objects' state, and buffers that come
// to differ.
int64_t expected_size(const Descriptions& descriptions, int world_size, int rank) {
  const Index index = plan_writes(descriptions, {}, world_size, rank).index;
  const native::RankLayout layout = native::layout_of(index, native::Offsets(index), rank);
  SlotHeader header;
  for (const auto& [number, image] : layout.files) header.files.push_back({number, image.size()});
  header.index = native::TextRecord::of(native::encode_index(index));
  const int64_t size = Slot::size_for(header);
  constexpr int64_t kBytesForName = 256;
  return round_up(size + (size / 32) + (kBytesForName * std::ssize(index.names)) +
                      std::clamp(size, 256 * kKiB, 4 * kMiB),
                  kBlockSize);
}

}  // namespace

void preallocate_slots(Group& group, SlotPool& pool, Background& background,
                       const StateSource& expected_state, Device::Pinner pin, const Phase& phase) {
  // Before the collective, and so before any neighbour has taken its share.
  const int64_t room = pool.room();
  const std::optional<int64_t> known = pool.fitting_size();
  std::function<int64_t()> size = [known] { return known.value_or(0); };
  if (on_any_rank(group, phase, !known)) {
    const State* state = nullptr;
    const bool failed = capture_error([&] { state = &expected_state(); }).has_value();
    if (on_any_rank(group, phase, failed)) return;
    Descriptions descriptions = gather_descriptions(group, describe(*state), phase);
    if (!known)
      size = std::bind_front(expected_size, std::move(descriptions), group.size(), group.rank());
    if (state->device()) pin = state->device()->pinner();
  }
  try {
    pool.preallocate(background, room, std::move(size), std::move(pin));
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): out of threads.
  }
}

}  // namespace shardkeep
