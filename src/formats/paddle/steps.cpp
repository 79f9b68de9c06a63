#include "formats/paddle/steps.h"

#include <algorithm>
#include <limits>

#include "formats/common/optimizer_names.h"

namespace shardkeep::paddle {
namespace {

constexpr std::array kUsualBetas = {0.9,   0.999, 0.95,   0.98,   0.99, 0.995, 0.997,
                                    0.998, 0.96,  0.9995, 0.9999, 0.8,  0.85,  0.5};

// After this many steps the powers of all usual betas have underflowed, so Adam corrects no bias.
constexpr int64_t kLongRun = 1'000'000;

}  // namespace

std::optional<int64_t> StepCounter::steps_under(const Betas& betas, const Betas& powers,
                                                bool wide) {
  const int64_t steps =
      steps_of_powers(std::array<Power, 2>{{{powers[0], betas[0]}, {powers[1], betas[1]}}}, -1)
          .value_or(-1);
  if (steps < 0 || steps > budget_) return std::nullopt;
  budget_ -= steps;
  for (const size_t i : {0U, 1U}) {
    const double power = beta_power(betas.at(i), steps, wide);
    // Whether numbers below the least normal one become 0 depends on the hardware.
    if (power != powers.at(i) && std::max(power, powers.at(i)) >= std::numeric_limits<float>::min())
      return std::nullopt;
  }
  return steps;
}

StepCounter::Count StepCounter::search(const Betas& powers, bool wide) {
  if (std::ranges::max(powers) < std::numeric_limits<float>::min())
    return {recorded_step.value_or(kLongRun), recorded_betas};
  if (recorded_betas) {
    if (const auto steps = steps_under(*recorded_betas, powers, wide))
      return {steps, recorded_betas};
  }
  Count found{recorded_step, std::nullopt};
  bool is_unique = true;
  for (const double first : kUsualBetas) {
    for (const double second : kUsualBetas) {
      const auto steps = steps_under({first, second}, powers, wide);
      if (!steps) continue;
      is_unique = is_unique && !found.betas;
      found = {steps, Betas{first, second}};
    }
  }
  // A power that has underflowed does not tell its beta.
  if (!is_unique) found.betas.reset();
  return found;
}

StepCounter::Count StepCounter::count(const Betas& powers, bool wide) {
  if (!(powers[0] >= 0 && powers[1] >= 0)) return {recorded_step, std::nullopt};
  const auto [known, added] = known_.try_emplace(powers);
  if (added) known->second = search(powers, wide);
  return known->second;
}

}  // namespace shardkeep::paddle
