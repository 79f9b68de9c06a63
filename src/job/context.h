// What the parts of a save or of a Checkpointer have in common. Nothing in it changes.
#pragma once

#include "job/options.h"
#include "job/setup.h"
#include "job/storage_domain.h"
#include "run/events.h"

namespace shardkeep {

struct JobContext {
  std::shared_ptr<Store> store;
  Group& group;
  CheckpointerOptions options;
  Neighbours neighbours;
  StorageDomain domain;

  // The path of a step's folder.
  std::string folder_of(int64_t step) const {
    return join_path(options.folder, native::step_folder_name(step));
  }
  // Collective. Runs `work` once for each of the job's folders, on the rank that leads there.
  void in_each_folder(const Phase& phase, const std::function<void()>& work) const {
    run_collectively(group, phase, [&] {
      if (domain.leads) work();
    });
  }
  // Adds an event to the run's log. Every rank calls it, and each folder gets it once.
  void record(const Event& event) const {
    if (domain.leads) record_event_briefly(store, options.folder, event);
  }
  // Warns the user. Every rank calls it, and rank 0 speaks.
  void warn(const std::string& message) const {
    if (group.rank() == 0) options.log(Level::kWarning, message);
  }
  // Warns of something that a restore has had to skip or repair, and logs that in the run.
  void warn_of_fallback(const std::string& message) const {
    if (group.rank() == 0) record({EventKind::kFallback, {}, message});
    warn(message);
  }
};

// The phase in which a Checkpointer with these options starts.
Phase start_phase(const CheckpointerOptions& options);

// Collective. Checks a Checkpointer's options, and finds out what the ranks share.
JobContext start_job(const std::shared_ptr<Store>& store, Group& group,
                     CheckpointerOptions options);

}  // namespace shardkeep
