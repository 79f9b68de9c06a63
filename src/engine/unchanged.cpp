#include "engine/unchanged.h"

#include <atomic>
#include <cstring>

#include "engine/digest.h"
#include "engine/io_options.h"

namespace shardkeep {
namespace {

using Segments = std::span<const LiveFill::Segment>;

// The two digests come from different code, so a device that errs only costs a copy.
bool have_same_digests(const LiveFill& live, Segments segments, std::span<const std::byte> copy,
                       KnownDigests& known, int threads) {
  std::vector<StridedView> views;
  std::vector<StridedView> unknown;
  for (const LiveFill::Segment& segment : segments) {
    views.push_back(live.view_of(segment));
    if (known.contains({segment.begin, segment.end})) continue;
    unknown.push_back(StridedView::of_bytes(const_cast<std::byte*>(copy.data()) + segment.begin,
                                            segment.end - segment.begin));
  }
  const std::vector<uint64_t> added = digests_of(nullptr, unknown, threads);
  for (size_t i = 0; i < unknown.size(); ++i) {
    const int64_t begin = unknown[i].data - copy.data();
    known[{begin, begin + unknown[i].bytes()}] = added[i];
  }
  return std::ranges::equal(
      digests_of(live.device(), views, threads), segments, {}, {},
      [&](const LiveFill::Segment& one) { return known.at({one.begin, one.end}); });
}

}  // namespace

bool is_unchanged(const LiveFill& live, std::span<const std::byte> copy,
                  std::span<const uint64_t> checksums, KnownDigests& known, int threads) {
  if (live.uses_device()) {
    // A file that changes mostly does so all over, which its header and first tensor show.
    const Segments all = live.segments();
    const size_t first = std::min<size_t>(2, all.size());
    return have_same_digests(live, all.first(first), copy, known, threads) &&
           have_same_digests(live, all.subspan(first), copy, known, threads);
  }
  constexpr int64_t kTaskBytes = 4 * kMiB;
  std::atomic<bool> is_same = true;
  run_tasks({}, ceil_div(live.size(), kTaskBytes), threads, [&](int64_t index, int) {
    const int64_t begin = index * kTaskBytes;
    if (is_same && !live.has_checksums(begin, std::min(kTaskBytes, live.size() - begin),
                                       &checksums[static_cast<size_t>(begin / kBlockSize)]))
      is_same = false;
  });
  return is_same;
}

}  // namespace shardkeep
