#include "checkpointer/snapshotter.h"

#include "native/index_file.h"
#include "save/snapshot.h"

namespace shardkeep {
namespace {

// With room for what the expected state leaves out: values, objects' state, and buffers that come
// to differ.
Needs expected_needs(const Descriptions& descriptions, int world_size, int rank) {
  const Index index = plan_writes(descriptions, {}, world_size, rank).index;
  const native::RankLayout layout = native::layout_of(index, native::Offsets(index), rank);
  SlotHeader header;
  for (const auto& [number, image] : layout.files) header.files.push_back({number, image.size()});
  header.index = native::TextRecord::of(native::encode_index(index));
  Needs needs = Needs::of(header);
  const int64_t size = needs.slot;
  constexpr int64_t kBytesForName = 256;
  needs.slot = round_up(size + (size / 32) + (kBytesForName * std::ssize(index.names)) +
                            std::clamp(size, 256 * kKiB, 4 * kMiB),
                        kBlockSize);
  return needs;
}

// Null if no thread can be had. The copy is then finished at once.
std::shared_ptr<Overlap> finish_in_background(Background& background, const SlotPool& pool,
                                              const std::shared_ptr<Snapshot>& copy, int threads,
                                              const Watch& watch, bool has_neighbours) {
  // Where the host trains, the copy would take the core of a rank that is still in its save.
  const Seconds grace(has_neighbours && !copy->uses_device() ? 0.003 : 0);
  const auto finish = [&pool, copy, threads, watch, grace] {
    std::this_thread::sleep_for(grace);
    const auto failure = capture_any_error([&] { copy->finish(threads, watch); });
    pool.poke();
    if (failure) fail(failure->fault(), "step {} was not saved: {}", copy->step(), failure->what());
  };
  try {
    return std::make_shared<Overlap>(background, finish, !copy->uses_device());
  } catch (const std::system_error&) {
    copy->finish(threads);
    return nullptr;
  }
}

}  // namespace

void Snapshotter::prepare(const StateSource& expected_state, bool is_new_run, const Phase& phase) {
  Group& group = job_.group;
  // Before the collective, and so before any neighbour has taken its share.
  const int64_t room = pool_.room_to_preallocate();
  const std::optional<int64_t> known = pool_.fitting_size();
  std::function<Needs()> needs = [known] { return Needs{known.value_or(0)}; };
  if (on_any_rank(group, phase, !known || is_new_run)) {
    const State* state = nullptr;
    run_collectively(group, phase, [&] { state = &expected_state(); });
    Descriptions descriptions = gather_descriptions(group, describe(*state), phase);
    std::function<Needs()> planned =
        std::bind_front(expected_needs, std::move(descriptions), group.size(), group.rank());
    // Only here must the ranks' shards fit together: a job that resumes may just read a part.
    if (is_new_run)
      run_collectively(group, phase, [&] { planned = [found = planned()] { return found; }; });
    if (!known) needs = std::move(planned);
    if (state->device()) pool_.use_device(*state->device());
  }
  try {
    pool_.preallocate(background_, room, std::move(needs));
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): out of threads.
  }
}

void Snapshotter::set_layout(const SavePlanner::Result& agreed) {
  weights_ = weight_ranges(*agreed.local_plan, *agreed.state);
}

void Snapshotter::take(const SavePlanner::Result& agreed, const SaveAttempt& target,
                       const SaveOptions& options, Clock::time_point start, Saved& saved) {
  bool has_slot = false;
  tracker_.copy_begun();
  try {
    const auto& device = agreed.state->device();
    const int threads = job_.options.io.threads;
    SlotHeader header{target, job_.group.rank(), job_.neighbours.count, job_.options.policy};
    header.weights = weights_;
    const auto copy =
        std::make_shared<Snapshot>(agreed.local_plan, *agreed.state, std::move(header));
    if (device) pool_.use_device(*device);
    const bool overlaps = options.overlap && !options.stop;
    const auto begun = Clock::now();
    Snapshot::Delays delays;
    const SlotView view = copy->begin(
        pool_, options.persist ? std::optional(PersistFlags{.awaited = true}) : std::nullopt,
        overlaps, threads, delays);
    has_slot = true;
    if (overlaps && copy->copy_undeferrable(threads)) {
      saved.overlap = finish_in_background(background_, pool_, copy, threads, options.overlap,
                                           job_.neighbours.count > 1);
      const MutexLock lock(mutex_);
      last_overlap_ = saved.overlap;
    } else {
      copy->finish(threads);
    }
    saved.wait_seconds += delays.wait;
    saved.setup_seconds += delays.setup;
    saved.snapshot_seconds = seconds_since(begun) - delays.wait - delays.setup;
    if (options.persist) {
      saved.future = pool_.track(view, start);
      pending_.add(saved.future);
      commit_.track(saved.future);
    }
    if (saved.overlap) overlapped_ = saved;
    saved.bytes = view.header.bytes();
    divergence_.start(background_, view);
    replicator_.start(view, pool_.node());
  } catch (const Error& error) {
    give_up(target, options.persist, has_slot, error.what());
    throw;
  } catch (const std::bad_alloc&) {
    give_up(target, options.persist, has_slot, "out of memory");
    fail(Fault::kIo, "step {} was not saved: out of memory", target.step);
  } catch (...) {
    give_up(target, options.persist, has_slot, "its save was interrupted");
    throw;
  }
  tracker_.copy_accepted(target, options.persist);
}

// The other ranks have gone on with the save. If it is persistent, a marker in storage tells them
// of the failure, and the agent writes that if the save `has_slot`. If it is a save to memory, they
// hear at the next collective.
void Snapshotter::give_up(const SaveAttempt& target, bool persist, bool has_slot,
                          std::string_view cause) {
  replicator_.start(std::nullopt, pool_.node());
  if (persist) {
    if (!has_slot) void_attempt(*job_.store, target, job_.group.rank(), cause);
  } else if (job_.group.size() > 1) {
    failure_.emplace(Fault::kIo, fmt::format("step {} was not saved: {}", target.step, cause));
  }
}

void Snapshotter::end_overlap(const IoOptions& io) {
  if (!overlapped_) return;
  const Saved saved = *overlapped_;
  const auto failure = saved.overlap->await(io);
  overlapped_.reset();
  if (!failure) return;
  if (saved.future) {
    torn_ = saved.future;
  } else if (!saved.overlap->is_raised() || job_.group.size() > 1) {
    failure_ = failure;
  }
  tracker_.copy_failed();
}

void Snapshotter::end_background(bool needs_slots, const IoOptions& io) {
  pool_.end_preallocation(!needs_slots, io);
  end_overlap(io);
  end_divergence_check();
}

void Snapshotter::await_copy() const {
  MutexLock lock(mutex_);
  const std::shared_ptr<Overlap> overlap = last_overlap_;
  lock.unlock();
  if (overlap) overlap->hold_up_training(job_.options.io);
}

void Snapshotter::raise_failure() {
  if (const auto failure = std::exchange(failure_, std::nullopt)) throw Error(*failure);
}

}  // namespace shardkeep
