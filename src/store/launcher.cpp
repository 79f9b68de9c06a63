#include "store/launcher.h"

#include <array>
#include <cstdlib>

#include "base/error.h"
#include "base/text.h"

namespace shardkeep {
namespace {

std::optional<int> number_in(const char* variable) {
  const char* text = std::getenv(variable);
  if (text == nullptr) return std::nullopt;
  const auto number = parse_digits(text);
  if (!number || *number > INT32_MAX)
    fail(Fault::kInvalid, "{} is {}, and should be a whole number", variable, quote(text));
  return static_cast<int>(*number);
}

}  // namespace

// torchrun's come first, since Slurm may have started it, once for each machine.
std::optional<Launch> find_launch() {
  constexpr std::array<std::array<const char*, 3>, 3> kVariables = {{
      {"RANK", "WORLD_SIZE", "LOCAL_RANK"},
      {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"},
      {"SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"},
  }};
  for (const auto& [rank_name, size_name, local_name] : kVariables) {
    const auto rank = number_in(rank_name);
    const auto size = number_in(size_name);
    if (!rank || !size) continue;
    if (*rank >= *size)
      fail(Fault::kInvalid, "{} is {}, but {} is {}", rank_name, *rank, size_name, *size);
    return Launch{*rank, *size, number_in(local_name).value_or(0),
                  std::max(1, number_in("LOCAL_WORLD_SIZE").value_or(1))};
  }
  return std::nullopt;
}

}  // namespace shardkeep
