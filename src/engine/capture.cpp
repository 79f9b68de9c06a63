#include "engine/capture.h"

#include <atomic>
#include <future>

namespace shardkeep {
namespace {

constexpr int64_t kCaptureTaskBytes = 4 * kMiB;
constexpr int64_t kMostStashedBytes = 8 * kMiB;

// A segment's samples are evenly spaced spots, one for every 128 KiB, and its very end.
constexpr size_t kSamplesPerSegment = 2;
void add_samples(const LiveFill::Segment& segment, const StridedView& view,
                 std::vector<StridedView>& samples) {
  const int64_t bytes = view.bytes();
  const int64_t spots = std::clamp<int64_t>(bytes / (128 * kKiB), 8, 1024);
  if (segment.is_dense()) {
    const int64_t width = std::min<int64_t>(32, bytes);
    const int64_t apart = (bytes - width) / spots;  // Whole cache lines, so that a spot takes one.
    samples.push_back(
        {view.data, {spots, width}, {apart < 64 ? apart : round_down(apart, 64), 1}, 1});
    samples.push_back({view.data + (bytes - width), {1, width}, {width, 1}, 1});
    return;
  }
  StridedView sample = view;
  int64_t wanted = 4 * spots;
  for (size_t d = 0; d < view.shape.size(); ++d) {
    const bool is_last = d + 1 == view.shape.size();
    const int64_t count = std::min(view.shape[d], is_last ? wanted : std::min(wanted, spots));
    if (count > 1) sample.strides[d] *= (view.shape[d] - 1) / (count - 1);
    sample.shape[d] = count;
    wanted = ceil_div(wanted, count);
  }
  samples.push_back(sample);
  view.cut(bytes - view.item, bytes, [&](const StridedView& last) { samples.push_back(last); });
}

}  // namespace

Capture::Capture(std::vector<File> files, Device* device)
    : files_(std::move(files)), device_(device) {
  for (const File& file : files_) left_.push_back({&file, 0, file.fill.size()});
}

void Capture::find_samples() {
  for (File& file : files_) {
    for (const LiveFill::Segment& segment : file.fill.segments()) {
      if (!segment.is_deferrable) continue;
      sampled_.push_back({&file, &segment});
      add_samples(segment, file.fill.view_of(segment), samples_);
    }
  }
}

// From now on, the `stashed` segments are read from a copy that comes with the samples.
void Capture::take_samples(const std::vector<Located>& stashed) {
  std::vector<StridedView> views;
  if (!stashed.empty()) views = samples_;
  for (const auto& [file, segment] : stashed) views.push_back(file->fill.view_of(*segment));
  const Gathered& taken = taken_.emplace(device_, stashed.empty() ? samples_ : views);
  for (size_t i = 0; i < stashed.size(); ++i)
    stashed[i].file->fill.redirect(*stashed[i].segment, taken[samples_.size() + i].data());
}

bool Capture::defer_all() {
  File& file = files_.at(0);
  std::vector<Located> stashed;
  int64_t bytes = 0;
  for (const LiveFill::Segment& segment : std::span(file.fill.segments()).subspan(1)) {
    if (segment.is_deferrable) continue;
    stashed.push_back({&file, &segment});
    bytes += segment.end - segment.begin;
  }
  if (bytes > kMostStashedBytes || stashed.size() + 1 == file.fill.segments().size()) return false;
  find_samples();
  take_samples(stashed);
  return true;
}

void Capture::aim(std::byte* to, uint64_t* checksums) {
  files_.at(0).to = to;
  files_.at(0).checksums = checksums;
}

bool Capture::copy_undeferrable(int threads) {
  find_samples();
  // Small tensors on a device come in one copy with the samples, and wait on the host. In their
  // places, each would take a copy of its own.
  std::vector<Located> stashed;
  int64_t room = sampled_.empty() ? 0 : kMostStashedBytes;
  std::vector<Range> now;
  left_.clear();
  for (File& file : files_) {
    const int64_t size = file.fill.size();
    int64_t done = 0;
    for (const LiveFill::Segment& segment : file.fill.segments()) {
      if (segment.is_deferrable) continue;
      if (const int64_t bytes = segment.end - segment.begin;
          is_on_device(segment.data) && bytes < std::min(room, kBlockSize)) {
        stashed.push_back({&file, &segment});
        room -= bytes;
        continue;
      }
      const int64_t begin = round_down(segment.begin, kBlockSize);
      if (begin > done) left_.push_back({&file, done, begin});
      if (begin > done || done == 0) now.push_back({&file, begin, begin});
      done = now.back().end = std::min(round_up(segment.end, kBlockSize), size);
    }
    if (done < size) left_.push_back({&file, done, size});
  }
  if (!left_.empty()) take_samples(stashed);
  copy(now, threads);
  return !left_.empty();
}

void Capture::copy_rest(int threads) { copy(std::exchange(left_, {}), threads); }

void Capture::copy(const std::vector<Range>& ranges, int threads) const {
  Transfer transfer(device_, Device::Way::kDown);
  std::vector<Range> tasks;
  int64_t bytes = 0;
  for (const auto& [file, begin, end] : ranges) {
    file->fill.download(begin, end - begin, file->to + begin, transfer);
    for (int64_t at = begin; at < end; at += kCaptureTaskBytes)
      tasks.push_back({file, at, std::min(at + kCaptureTaskBytes, end)});
    bytes += end - begin;
  }
  // Below this address, all that comes from a device has landed.
  constexpr uintptr_t kAll = UINTPTR_MAX;
  std::atomic<uintptr_t> landed = device_ != nullptr ? 0 : kAll;
  std::atomic<bool> failed = false;
  const auto work = [&] {
    const int workers = bytes > kCaptureTaskBytes ? threads : 1;
    run_tasks({}, std::ssize(tasks), workers, [&](int64_t index, int) {
      const auto& [file, begin, end] = tasks[static_cast<size_t>(index)];
      const auto needed = reinterpret_cast<uintptr_t>(file->to + end);
      for (uintptr_t seen = landed; seen < needed; seen = landed) landed.wait(seen);
      if (failed) return;
      file->fill.snapshot(begin, end - begin, file->to + begin,
                          file->checksums + (begin / kBlockSize));
    });
  };
  if (device_ == nullptr) return work();

  // This thread keeps the bus busy, and the others follow it.
  const auto publish = [&](const std::byte* pending) {
    landed = pending != nullptr ? reinterpret_cast<uintptr_t>(pending) : kAll;
    landed.notify_all();
  };
  auto followers =
      std::async(bytes > kCaptureTaskBytes ? std::launch::async : std::launch::deferred, work);
  try {
    transfer.finish(publish);
  } catch (...) {
    failed = true;
    publish(nullptr);
    throw;
  }
  publish(nullptr);
  followers.get();
}

std::optional<uint32_t> Capture::find_changed() const {
  if (!taken_) return std::nullopt;
  std::vector<StridedView> copied;
  copied.reserve(samples_.size());
  for (const Located& one : sampled_) {
    StridedView view = one.file->fill.view_of(*one.segment);
    view.data = one.file->to + one.segment->begin;
    view.strides = dense_strides(view.shape, view.item);
    add_samples(*one.segment, view, copied);
  }
  for (const Gathered& found : {Gathered(nullptr, copied), Gathered(device_, samples_)}) {
    for (size_t i = 0; i < samples_.size(); ++i) {
      if (!std::ranges::equal(found[i], (*taken_)[i]))
        return sampled_[i / kSamplesPerSegment].segment->id;
    }
  }
  return std::nullopt;
}

}  // namespace shardkeep
