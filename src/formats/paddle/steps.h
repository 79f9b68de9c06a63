// Finds Adam's step and betas from the powers of its betas, which are all that Paddle keeps.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>

namespace shardkeep::paddle {

using Betas = std::array<double, 2>;

class StepCounter {
 public:
  // What a trainer has recorded beside the optimizer.
  std::optional<int64_t> recorded_step;
  std::optional<Betas> recorded_betas;

  struct Count {
    std::optional<int64_t> steps;
    std::optional<Betas> betas;
  };
  // Accepts betas only if they give exactly these powers, or if the powers have underflowed.
  Count count(const Betas& powers, bool wide);

 private:
  std::optional<int64_t> steps_under(const Betas& betas, const Betas& powers, bool wide);
  Count search(const Betas& powers, bool wide);

  std::map<Betas, Count> known_;
  int64_t budget_ = int64_t{1} << 30U;  // How many multiplications the searches may still take.
};

}  // namespace shardkeep::paddle
