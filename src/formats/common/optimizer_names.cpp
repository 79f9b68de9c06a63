#include "formats/common/optimizer_names.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

namespace shardkeep {
namespace {

struct OptStateSpelling {
  std::string_view opt_state;
  std::string_view accumulator;
};

constexpr std::array<OptStateSpelling, 4> kOptStateSpellings = {{
    {"exp_avg", "moment1"},
    {"exp_avg_sq", "moment2"},
    {"max_exp_avg_sq", "moment2_max"},
    {"momentum_buffer", "velocity"},
}};

template <typename Real>
double multiplied(Real beta, int64_t steps) {
  Real power = beta;
  for (; steps > 0 && power * beta < power; --steps) power *= beta;
  return power;
}

}  // namespace

std::string_view optimizer_state_name(std::string_view accumulator) {
  const auto* found =
      std::ranges::find(kOptStateSpellings, accumulator, &OptStateSpelling::accumulator);
  return found == kOptStateSpellings.end() ? accumulator : found->opt_state;
}

std::string_view accumulator_name(std::string_view opt_state) {
  const auto* found =
      std::ranges::find(kOptStateSpellings, opt_state, &OptStateSpelling::opt_state);
  return found == kOptStateSpellings.end() ? opt_state : found->accumulator;
}

double beta_power(double beta, int64_t steps, bool wide) {
  return wide ? multiplied(beta, steps) : multiplied(static_cast<float>(beta), steps);
}

std::optional<int64_t> steps_of_powers(std::span<const Power> powers,
                                       std::optional<int64_t> recorded) {
  constexpr double kMostError = 0.3;  // In steps.
  std::optional<int64_t> found;
  for (const auto& [value, given] : powers) {
    const bool narrow = static_cast<float>(value) == value;
    const double beta = narrow ? static_cast<float>(given) : given;
    if (!(value >= std::numeric_limits<float>::min() && value < 1 && beta > 0 && beta < 1))
      continue;
    const double steps = std::max(0.0, (std::log(value) / std::log(beta)) - 1);
    if (!found) found = std::llround(steps);
    if (std::abs(steps - static_cast<double>(*found)) > kMostError)
      return recorded ? recorded : found;
  }
  return found ? found : recorded;
}

}  // namespace shardkeep
