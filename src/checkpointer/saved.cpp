#include "checkpointer/saved.h"

#include "base/text.h"
#include "staging/pending_saves.h"

namespace shardkeep {

void Reporter::report(const Saved& saved, const SaveOptions& options) {
  const Log& log = options_.log;
  if (saved.skipped) {
    if (!saved.stop)
      log(Level::kInfo, fmt::format("step {}: skipped, as a rank has no free slot", saved.step));
    return;
  }
  const std::string copy =
      saved.overlap ? fmt::format("copying {} while training goes on", format_bytes(saved.bytes))
                    : "copied " + format_transfer(saved.bytes, saved.snapshot_seconds);
  log(Level::kInfo, fmt::format("step {}: {}; training was blocked for {:.3f} s, {:.3f} s of it "
                                "waiting for a slot",
                                saved.step, copy, saved.stall_seconds, saved.wait_seconds));
  constexpr double kNoticeableWait = 0.1;
  const bool has_replicas = options_.replicas > 0;
  if (saved.wait_seconds > kNoticeableWait && !std::exchange(told_of_wait_, true)) {
    log(Level::kWarning,
        fmt::format("step {} waited {:.3f} s for a free slot, as {} behind the saves. {} "
                    "less often, or pass skip_if_busy=True. Later waits are logged at level INFO",
                    saved.step, saved.wait_seconds,
                    has_replicas ? "storage or the network is" : "storage is",
                    has_replicas ? "Save" : "Persist"));
  }
  const auto& best = options_.policy.retention.best;
  if (!best || !is_first_ || options.metrics.empty() || told_of_metric_) return;
  const bool named = options.metrics.contains(best->metric);
  told_of_metric_ = named != options.persist;
  if (!told_of_metric_) return;
  log(Level::kWarning,
      fmt::format("step {} cannot be among the best by {}, since {}", saved.step,
                  quote(best->metric),
                  named ? "it is saved with persist=False" : "its metrics lack that"));
}

}  // namespace shardkeep
