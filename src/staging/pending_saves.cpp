#include "staging/pending_saves.h"

#include "base/text.h"

namespace shardkeep {

std::string format_transfer(int64_t bytes, double seconds) {
  const double rate = static_cast<double>(bytes) / std::max(seconds, 1e-6);
  return fmt::format("{} in {:.3f} s ({}/s)", format_bytes(bytes), seconds,
                     format_bytes(static_cast<int64_t>(rate)));
}

void PendingSaves::report(const Entry& entry, const PersistFuture::Result& result) {
  const PersistFuture& future = *entry.future;
  if (result.failure) {
    if (entry.inherited && result.outcome == Outcome::kFailed) {
      log_(Level::kWarning, fmt::format("while persisting what an earlier job left in memory: {}",
                                        result.failure->what()));
    }
    return;
  }
  log_(Level::kInfo, fmt::format("step {}: persisted {}; {} {:.3f} s after the save", future.step(),
                                 format_transfer(future.bytes(), result.persist_seconds),
                                 result.outcome == Outcome::kSealed ? "sealed" : "committed",
                                 result.commit_seconds));
  if (std::exchange(last_notice_, result.notice) != result.notice && !result.notice.empty()) {
    log_(Level::kWarning, fmt::format("step {} is saved, but older steps could not be deleted: {}",
                                      future.step(), result.notice));
  }
}

bool PendingSaves::review() {
  bool failed = false;
  for (size_t i = 0; i < entries_.size();) {
    const Entry entry = entries_[i];
    const auto result = entry.future->is_settled() ? entry.future->result() : std::nullopt;
    const bool unraised =
        result && result->failure && !entry.inherited && !entry.future->is_raised();
    failed = failed || unraised;
    if (!result || unraised) {
      ++i;
      continue;
    }
    entries_.erase(entries_.begin() + static_cast<ptrdiff_t>(i));
    report(entry, *result);  // Last, since an interrupt may come out of the log.
  }
  return failed;
}

void PendingSaves::drain(const WaitOptions& wait_options) {
  const auto stuck = capture_error([&] {
    for (const Entry& entry : entries_) entry.future->wait(true, wait_options);
  });
  review();
  std::optional<Fault> fault;
  std::string message;
  const auto add = [&](const Error& error) {
    message += fmt::format("{}{}", fault ? "\n" : "", error.what());
    fault = fault.value_or(error.fault());
  };
  for (const auto& [future, inherited] : entries_) {
    const auto result = future->result();
    if (inherited || future->is_raised() || !result || !result->failure) continue;
    add(*result->failure);
    future->set_raised();
  }
  if (stuck) add(*stuck);
  if (fault) throw Error(*fault, message);
}

}  // namespace shardkeep
