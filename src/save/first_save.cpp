#include "save/first_save.h"

#include <cstring>

#include "base/mutex.h"
#include "base/text.h"
#include "engine/rounding.h"
#include "engine/transfer.h"

namespace shardkeep {
namespace {

constexpr int64_t kRoundBytes = 4 * kMiB;
// Gradients are often computed in bfloat16, whose rounding then shows in tensors of any dtype.
constexpr double kTrainingRounding = 1.0 / 128;

struct KnownDifferences {
  Mutex mutex;
  NameSet names SK_GUARDED_BY(mutex);
};

KnownDifferences& known_differences() {
  static KnownDifferences known;
  return known;
}

// `names` differ, and the first does between these ranks.
[[noreturn]] void fail_differing(std::span<const std::string> names, int rank, int other) {
  fail(Fault::kInvalid,
       "{} differs between rank {} and rank {}{}. What several ranks give under one name is taken "
       "for copies of one thing, and stored once. If each rank has its own, wrap it in sk.PerRank; "
       "if they are parts of one tensor, in sk.Shard, or give the guide a split, average, layers "
       "or experts rule for it. The two names of a guide's tie, and the heads that ranks share, "
       "must be equal",
       quote(names[0]), std::min(rank, other), std::max(rank, other),
       names.size() > 1 ? " (and so do " + quote_some(names.subspan(1)) + ")" : "");
}

// A range of a tensor, which the rank that writes it sends to the other holders.
struct SharedRange {
  uint32_t id;
  Region region;
  int writer;
  DType dtype;
  size_t first_word;

  size_t bytes() const { return static_cast<size_t>(region.size() * size_of(dtype)); }
};

// How a rank's own copy compares with such a range.
enum Finding : char { kNotHeld = '-', kClose = '=', kDifferent = '!' };

// Sends the ranges in sums of bounded size, since a group need have no links.
class CopyInspector {
 public:
  CopyInspector(Group& group, const BoundPlan& bound, const State& state, const Phase& phase)
      : group_(group), bound_(bound), state_(state), phase_(phase) {}

  void add_value(uint32_t id) {
    const LiveEntry* entry = entry_for(id);
    std::vector<Collapsed> texts =
        gather_distinct(group_, entry != nullptr ? state_.json_of(*entry) : "", phase_);
    std::erase_if(texts, [](const Collapsed& text) { return text.bytes.empty(); });
    for (const Collapsed& text : texts) {
      if (!values_are_close(texts[0].bytes, text.bytes))
        fail_differing({&bound_.plan.index.names[id], 1}, texts[0].ranks[0], text.ranks[0]);
    }
  }

  void add_tensor(uint32_t id, const Family& family) {
    const int64_t step = kRoundBytes / size_of(family.spec.dtype);
    for (const PartRun& run : family.runs) {
      for (int i = 0; i < run.count; ++i) {
        const Region part = run.region(i);
        for (int64_t at = part.begin; at < part.end; at += step) {
          const Region stretch{part.box, at, std::min(at + step, part.end)};
          ranges_.push_back({id, stretch, run.rank(i), family.spec.dtype, words_});
          words_ += (ranges_.back().bytes() + sizeof(uint64_t) - 1) / sizeof(uint64_t);
          if (words_ * sizeof(uint64_t) >= kRoundBytes) flush();
        }
      }
    }
  }

  void flush() {
    if (ranges_.empty()) return;
    std::vector<uint64_t> words(std::exchange(words_, 0));
    const std::vector<SharedRange> ranges = std::exchange(ranges_, {});
    run_collectively(group_, phase_, [&] {
      for (const SharedRange& range : ranges) {
        if (range.writer != group_.rank()) continue;
        with_own_copy(range, [&](std::span<const std::byte> own) {
          std::memcpy(&words[range.first_word], own.data(), own.size());
        });
      }
    });
    group_.sum(words, phase_.text);
    std::string findings;
    const auto problem = capture_error([&] {
      for (const SharedRange& range : ranges) {
        const auto shown = std::as_bytes(std::span(words).subspan(range.first_word));
        findings.push_back(compare_with(range, shown.first(range.bytes())));
      }
    });
    if (on_any_rank(group_, phase_, findings.find(kDifferent) != std::string::npos, problem))
      fail_on(ranges, gather_distinct(group_, findings, phase_));
  }

 private:
  const LiveEntry* entry_for(uint32_t id) const {
    const uint32_t at = bound_.entry_of[id];
    return at == BoundPlan::kAbsent ? nullptr : &state_.entries()[at];
  }

  // Does nothing unless this rank holds the range.
  void with_own_copy(const SharedRange& range,
                     const std::function<void(std::span<const std::byte>)>& visit) const {
    const LiveEntry* entry = entry_for(range.id);
    if (entry == nullptr) return;
    const Region& region = range.region;
    for (const LocalRegion& local : state_.layout_of(*entry).local_regions) {
      const Region& held = local.region;
      if (held.box != region.box || region.begin < held.begin || held.end < region.end) continue;
      std::vector<StridedView> views;
      for_each_box(region,
                   [&](const Box& box) { views.push_back(state_.view_of(*entry, local, box)); });
      const Gathered gathered(state_.device().get(), views);
      visit({gathered[0].data(), range.bytes()});
    }
  }

  Finding compare_with(const SharedRange& range, std::span<const std::byte> shown) const {
    if (range.writer == group_.rank()) return kClose;
    const double rounding = rounding_of(range.dtype);
    Finding finding = kNotHeld;
    with_own_copy(range, [&](std::span<const std::byte> own) {
      Closeness closeness(range.dtype, rounding == 0 ? 0 : std::max(rounding, kTrainingRounding));
      closeness.add(shown, own);
      finding = closeness.is_close() ? kClose : kDifferent;
    });
    return finding;
  }

  [[noreturn]] void fail_on(const std::vector<SharedRange>& ranges,
                            const std::vector<Collapsed>& findings) const {
    std::vector<std::string> names;
    std::pair<int, int> ranks;
    for (size_t at = 0; at < ranges.size(); ++at) {
      const auto first_with = [&](Finding finding) {
        return std::ranges::find_if(
            findings, [&](const Collapsed& sent) { return sent.bytes.at(at) == finding; });
      };
      const auto odd = first_with(kDifferent);
      if (odd == findings.end()) continue;
      if (names.empty()) ranks = {first_with(kClose)->ranks[0], odd->ranks[0]};
      const std::string& name = bound_.plan.index.names[ranges[at].id];
      if (names.empty() || names.back() != name) names.push_back(name);
    }
    fail_differing(names, ranks.first, ranks.second);
  }

  Group& group_;
  const BoundPlan& bound_;
  const State& state_;
  const Phase& phase_;
  std::vector<SharedRange> ranges_;
  size_t words_ = 0;
};

}  // namespace

void refuse_plain_differences(Group& group, const BoundPlan& bound, const State& state,
                              std::span<const uint32_t> ids, const Phase& phase) {
  std::vector<const Family*> families(bound.entry_of.size());
  for (const Family& family : bound.plan.index.families) {
    for (const uint32_t member : family.members) families[member] = &family;
  }
  CopyInspector inspector(group, bound, state, phase);
  for (const uint32_t id : ids) {
    const Family& family = *families[id];
    family.spec.kind == Kind::kValue ? inspector.add_value(id) : inspector.add_tensor(id, family);
  }
  inspector.flush();
}

void note_known_differences(std::span<const std::string> names) {
  KnownDifferences& known = known_differences();
  const MutexLock lock(known.mutex);
  known.names.insert(names.begin(), names.end());
}

bool is_known_difference(std::string_view name) {
  KnownDifferences& known = known_differences();
  const MutexLock lock(known.mutex);
  return known.names.contains(name);
}

}  // namespace shardkeep
