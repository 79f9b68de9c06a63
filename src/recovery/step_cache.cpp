#include "recovery/step_cache.h"

#include "base/text.h"
#include "base/wire.h"
#include "run/quarantine.h"

namespace shardkeep {

void StepCache::read(const Phase& phase) {
  const std::string listed = run_on_root(job_.group, phase, [&] {
    WireWriter out;
    for (const native::StepFolder& folder : native::list_steps(*job_.store, job_.options.folder)) {
      if (!folder.committed) continue;
      out.put(folder.step);
      out.put(folder.superseded ? 1 : 0);
    }
    return out.take();
  });
  committed_.clear();
  superseded_.clear();
  for (WireReader in(listed); !in.done();) {
    const int64_t step = in.get();
    (in.get<bool>() ? superseded_ : committed_).insert(step);
  }
  highest_ = committed_.empty() ? -1 : *committed_.rbegin();
}

void StepCache::check(int64_t step, Replace replace) const {
  const std::string& run = job_.options.folder;
  if (is_ahead(step)) return;
  if (!committed_.contains(step)) {
    fail(Fault::kInvalid,
         "step {} is behind step {}, which {} already has, so it would never be restored. Call "
         "restore() and go on from the step that it returns, roll back with restore(state, "
         "step=N), or use another folder",
         step, highest(), quote(run));
  }
  if (replace == Replace::kNo) {
    fail(Fault::kInvalid, "step {} is already committed in {}; pass overwrite=True to replace it",
         step, quote(run));
  }
}

void StepCache::make_way(int64_t step, const Phase& phase) {
  if (!superseded_.contains(step)) return;
  job_.in_each_folder(phase, [&] {
    const std::string folder = job_.folder_of(step);
    if (job_.store->status(join_path(folder, native::kSupersededName)))
      quarantine(*job_.store, folder, QuarantineReason::kSuperseded);
  });
  superseded_.erase(step);
}

}  // namespace shardkeep
