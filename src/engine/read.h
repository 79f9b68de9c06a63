// Runs a read plan, verifying every block that it touches.
#pragma once

#include "engine/io_options.h"
#include "engine/source.h"
#include "plan/read_plan.h"

namespace shardkeep {

// Stands between the tasks of a read and destinations that they cannot write to.
class ReadStaging {
 public:
  using Read = std::function<void(const ReadTask&)>;

  virtual ~ReadStaging() = default;
  // Returns the tasks to run, which are begun in that order.
  virtual std::vector<ReadTask> arrange(std::vector<ReadTask> tasks) = 0;
  // Runs the task at `index`, by calling `read` with other destinations. Thread-safe.
  virtual void run(size_t index, const ReadTask& task, const Read& read) = 0;
};

// Fails, naming the tensors and the file, at the first damage. The destinations then hold anything.
void run_copies(const Sources& sources, const std::vector<Copy>& copies, const IoOptions& io,
                ReadStaging* staging = nullptr);

// Reads `box` of one tensor, densely.
void read_box(const Sources& sources, std::string_view name, const Item& item, const Box& box,
              DType dtype, std::byte* to, const IoOptions& io);

// The same for a flat range, on this thread.
void read_region(const Sources& sources, std::string_view name, const Item& item,
                 const Region& region, DType dtype, std::byte* to);

// Reads all of a file, and returns the numbers, ascending, of the blocks that fail their checksum.
std::vector<int64_t> find_damaged_blocks(Files& store, const Source& source, const IoOptions& io);

}  // namespace shardkeep
