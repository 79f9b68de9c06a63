// What the tests share: random shapes, ranks as threads, and small states.
#pragma once

#include <gmock/gmock.h>

#include <deque>
#include <random>

#include "checkpointer/checkpointer.h"

namespace shardkeep::testing {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

// The message of the Error that `work` throws; empty if it throws none.
std::string error_of(const std::function<void()>& work);

class Random {
 public:
  explicit Random(uint64_t seed) : io_(seed) {}
  // From `least` to `most`, both included.
  int64_t between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(io_() % static_cast<uint64_t>(most - least + 1));
  }
  size_t below(size_t count) { return io_() % count; }
  bool chance(int one_in) { return between(1, one_in) == 1; }
  Dims shape(int64_t most_dims, int64_t most_size);
  Box box_in(const Dims& shape);
  std::vector<Box> tiling(const Box& box, int depth);
  std::vector<std::byte> bytes(int64_t count);

 private:
  std::mt19937_64 io_;
};

// The row-major positions, in a tensor of `shape`, of a box's elements.
std::vector<int64_t> positions_of(const Box& box, const Dims& shape);

using Tamper = std::function<void(std::span<std::byte>)>;

struct Network {
  bool has_links = true;
  Tamper tamper;  // Gets each message on its way.
};

// Runs `work` once for each rank, each on a thread of its own.
void run_ranks(int size, const std::function<void(const std::shared_ptr<Group>&)>& work,
               const Network& network = {});

// A state that owns its tensors, all of int32.
class OwnedState {
 public:
  explicit OwnedState(int rank) : state_(rank) {}
  // The local tensor is dense. One that is named "frozen" is so.
  std::vector<int32_t>& add(const std::string& name, const Dims& shape, const Sharding& sharding,
                            const Dims& local_shape, int32_t fill, Scope scope = Scope::kShared);
  std::vector<int32_t>& add(const std::string& name, const Dims& shape, int32_t fill,
                            Scope scope = Scope::kShared) {
    return add(name, shape, Whole{}, shape, fill, scope);
  }
  const State& finished();
  StateSource source();
  Receiver receiver();

 private:
  State state_;
  std::deque<std::vector<int32_t>> tensors_;
  bool finished_ = false;
};

// A folder that goes with the test; by default, on disk.
class TemporaryFolder {
 public:
  explicit TemporaryFolder(const std::string& parent = "");
  ~TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  std::string operator/(std::string_view name) const { return join_path(path_, name); }

 private:
  std::string path_;
};

inline void ignore_log(Level /*level*/, const std::string& /*message*/) {}

}  // namespace shardkeep::testing
