// What frameworks call an optimizer's state, and the two ways in which Adam counts its steps.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace shardkeep {

// These two translate between PyTorch's names, which a catalog has, and Paddle's. They return any
// other name unchanged.
std::string_view optimizer_state_name(std::string_view accumulator);
std::string_view accumulator_name(std::string_view opt_state);

constexpr std::string_view kStepState = "step";
// Paddle keeps each beta to the power of the next step. PyTorch would not keep those up to date.
constexpr std::string_view kFirstPowerState = "beta1_pow_acc";
constexpr std::string_view kSecondPowerState = "beta2_pow_acc";

constexpr bool is_power_state(std::string_view opt_state) {
  return opt_state == kFirstPowerState || opt_state == kSecondPowerState;
}

// The power after `steps` updates, each rounded as Paddle's is: to fp32, or if `wide` to fp64.
double beta_power(double beta, int64_t steps, bool wide = false);

struct Power {
  double value = 0;
  double beta = 0;
};

// Returns the number of updates. The powers decide, because a loss scaler skips steps; `recorded`
// is used where they have underflowed or disagree.
std::optional<int64_t> steps_of_powers(std::span<const Power> powers,
                                       std::optional<int64_t> recorded);

}  // namespace shardkeep
