#include "run/quarantine.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace shardkeep {
namespace {

std::string_view prefix_of(QuarantineReason why) {
  return why == QuarantineReason::kDamaged ? "damaged-" : "superseded-";
}

}  // namespace

std::string quarantine(Store& store, const std::string& folder, QuarantineReason why) {
  const std::string run = parent_of(folder);
  for (int number = 1;; ++number) {
    std::string path = join_path(run, fmt::format("{}{}{}", prefix_of(why), file_name_of(folder),
                                                  number > 1 ? fmt::format(".{}", number) : ""));
    if (store.rename(folder, path, Replace::kNo)) {
      store.sync_folder(run);
      return path;
    }
  }
}

std::vector<QuarantinedStep> list_quarantined(Store& store, const std::string& run) {
  std::vector<QuarantinedStep> found;
  for (const std::string& name : store.list(run)) {
    for (const QuarantineReason why : {QuarantineReason::kDamaged, QuarantineReason::kSuperseded}) {
      if (!name.starts_with(prefix_of(why))) continue;
      const std::string rest = name.substr(prefix_of(why).size());
      const size_t dot = rest.find('.');
      const auto step = native::parse_step_folder_name(rest.substr(0, dot));
      if (step && (dot == std::string::npos || parse_digits(rest.substr(dot + 1)))) {
        found.push_back({*step, why, join_path(run, name)});
      }
    }
  }
  std::ranges::sort(found, {}, [](const QuarantinedStep& f) { return std::pair(f.step, f.path); });
  return found;
}

std::vector<int64_t> make_newest(Store& store, const std::string& run, int64_t step) {
  std::vector<int64_t> superseded;
  for (const native::StepFolder& folder : native::list_steps(store, run)) {
    const std::string marker = join_path(folder.path, native::kSupersededName);
    if (folder.step == step && folder.superseded) {
      store.remove(marker);
      store.sync_folder(folder.path);
    }
    if (folder.step <= step || !folder.counts()) continue;
    superseded.push_back(folder.step);
    if (folder.is_link) {  // What it points to is not this run's to change.
      quarantine(store, folder.path, QuarantineReason::kSuperseded);
    } else {
      write_text(store, marker, "", Sync::kYes);
      store.sync_folder(folder.path);
    }
  }
  return superseded;
}

}  // namespace shardkeep
