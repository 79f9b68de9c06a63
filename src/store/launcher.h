// What a launcher such as torchrun or srun has told this process.
#pragma once

#include <optional>

namespace shardkeep {

struct Launch {
  int rank = 0;
  int size = 1;
  int local_rank = 0;  // Among those of the machine.
  int local_size = 1;
};

// Nothing if no launcher has started it. Fails if the variables make no sense.
std::optional<Launch> find_launch();

}  // namespace shardkeep
