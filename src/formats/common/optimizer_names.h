// The slots of optimizers: their spellings, and the two ways in which Adam counts its steps.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace shardkeep {

// A catalog has PyTorch's names. These two give any other name back as it is.
std::string_view optimizer_state_name(std::string_view accumulator);
std::string_view accumulator_name(std::string_view slot);

constexpr std::string_view kStepSlot = "step";
// Paddle keeps each beta to the power of the next step. PyTorch would not keep those up to date.
constexpr std::string_view kFirstPowerSlot = "beta1_pow_acc";
constexpr std::string_view kSecondPowerSlot = "beta2_pow_acc";

constexpr bool is_power_slot(std::string_view slot) {
  return slot == kFirstPowerSlot || slot == kSecondPowerSlot;
}

// The power after `steps` updates, each rounded as Paddle's is: to fp32, or if `wide` to fp64.
double beta_power(double beta, int64_t steps, bool wide = false);

struct Power {
  double value = 0;
  double beta = 0;
};

// The number of updates. `recorded` counts where the powers have underflowed or disagree. They
// tell better otherwise, as a loss scaler skips steps.
std::optional<int64_t> steps_of_powers(std::span<const Power> powers,
                                       std::optional<int64_t> recorded);

}  // namespace shardkeep
