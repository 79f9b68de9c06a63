#include "run/sharing.h"

#include <cstring>
#include <ranges>

#include "formats/native/run.h"
#include "plan/index.h"
#include "store/url.h"

namespace shardkeep {
namespace {

struct Original {
  std::string path;
  native::DataRecord record;
  bool is_checked = false;
};

// The frozen files of the newest step that has a sound manifest.
std::vector<Original> find_originals(Store& store, const std::string& run, uint64_t job) {
  const std::vector<native::StepFolder> steps = native::list_steps(store, run);
  std::vector<Original> originals;
  for (const native::StepFolder& step : std::views::reverse(steps)) {
    native::Manifest manifest;
    if (!step.counts() || step.is_link ||
        !quietly([&] { manifest = native::read_manifest(store, step.path); }))
      continue;
    for (const native::RankRecord& rank : manifest.ranks) {
      for (const native::DataRecord& file : rank.data) {
        if (file.number < kFirstFrozenFile) continue;
        const native::FileName name{native::Role::kData, rank.rank, manifest.attempt, file.number};
        originals.push_back({name.in(step.path), file, file.linked && manifest.attempt.job == job});
      }
    }
    break;
  }
  return originals;
}

bool has_content(const ReadFile& file, std::span<const std::byte> content, const Engine& engine) {
  constexpr size_t kStride = kMiB;
  constexpr size_t kMostCached = 64 * kMiB;
  std::vector<std::byte> buffer(kStride);
  for (size_t at = 0; at < content.size(); at += kStride) {
    const size_t count = std::min(kStride, content.size() - at);
    file.read(static_cast<int64_t>(at), std::span(buffer).first(count));
    if (std::memcmp(buffer.data(), content.data() + at, count) != 0) return false;
    if (const size_t end = at + count; end % kMostCached == 0 || end == content.size())
      file.uncache(static_cast<int64_t>(end));
    engine.advance(static_cast<int64_t>(count));
  }
  return true;
}

// The link comes first, so that what is compared cannot be taken away by retention.
bool link_to(Store& store, const Original& original, const std::string& path,
             std::span<const std::byte> content, const Engine& engine) {
  bool is_same = false;
  quietly([&] {
    const auto status = store.status(original.path);
    if (!status || status->is_link || status->size != std::ssize(content)) return;
    is_same = store.link(original.path, path) &&
              (original.is_checked || has_content(*store.open(path), content, engine));
  });
  if (!is_same) store.remove(path);
  return is_same;
}

}  // namespace

native::Linker linker_for(Store& store, const std::string& run, const native::Attempt& attempt,
                          const Engine& engine) {
  if (is_url(run)) return {};  // An object store has no links.
  return [&store, &engine, run, job = attempt.job, known = std::optional<std::vector<Original>>()](
             const std::string& path, std::span<const std::byte> content, uint64_t digest) mutable {
    if (!known) {
      known.emplace();
      quietly([&] { known = find_originals(store, run, job); });
    }
    const auto original = std::ranges::find_if(*known, [&](const Original& one) {
      return one.record.digest == digest && one.record.size == std::ssize(content);
    });
    return original != known->end() && link_to(store, *original, path, content, engine);
  };
}

}  // namespace shardkeep
