#include "save/overlap.h"

#include "base/error.h"

namespace shardkeep {

Overlap::Overlap(Background& background, std::function<void()> copy, bool shares_cores)
    : copy_(background.run([copy = std::move(copy), shares_cores, seconds = shared_seconds_] {
        const auto start = Clock::now();
        copy();
        if (shares_cores) *seconds = seconds_since(start);
      })) {}

bool Overlap::is_over() const { return copy_.wait_for(Seconds(0)) == std::future_status::ready; }

std::optional<Error> Overlap::await(const IoOptions& io) const {
  while (copy_.wait_for(Seconds(0.05)) != std::future_status::ready) io.check();
  return capture_error([&] { copy_.get(); });
}

void Overlap::hold_up_training(const IoOptions& io) {
  if (is_over()) return;
  const auto start = Clock::now();
  await(io);
  stall_seconds_ += seconds_since(start);
}

}  // namespace shardkeep
