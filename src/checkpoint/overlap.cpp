#include "checkpoint/overlap.h"

#include "checkpoint/group.h"

namespace shardkeep {

bool Overlap::is_over() const { return copy_.wait_for(Seconds(0)) == std::future_status::ready; }

std::optional<Error> Overlap::await(const Engine& engine) const {
  while (copy_.wait_for(Seconds(0.05)) != std::future_status::ready) engine.check();
  return problem_of([&] { copy_.get(); });
}

void Overlap::hold_up_training(const Engine& engine) {
  if (is_over()) return;
  const auto start = Clock::now();
  await(engine);
  stall_seconds_ += seconds_since(start);
}

}  // namespace shardkeep
