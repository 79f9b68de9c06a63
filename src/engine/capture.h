// Copies the images of files from live memory into a slot, all at once or the steady part later.
#pragma once

#include "engine/io_options.h"
#include "engine/live_fill.h"

namespace shardkeep {

class Capture {
 public:
  struct File {
    LiveFill fill;
    std::byte* to;  // Rises from file to file.
    uint64_t* checksums;
  };
  Capture(std::vector<File> files, Device* device);

  // Copies each block that has a byte which is not steady, and takes samples of the steady tensors.
  // Returns whether any block is left.
  bool copy_undeferrable(int threads);
  // Copies all that is left.
  void copy_rest(int threads);
  // After both: the id of a box whose samples differ, in the slot or in live memory as it is now.
  // The first shows a write that has been undone since; the second, one that is still under way.
  std::optional<uint32_t> find_changed() const;

 private:
  // Whole blocks, but for the end of a file.
  struct Range {
    const File* file;
    int64_t begin;
    int64_t end;
  };
  void copy(const std::vector<Range>& ranges, int threads) const;

  std::vector<File> files_;
  Device* device_;
  std::vector<Range> left_;
  struct Sampled {
    const File* file;
    const LiveFill::Segment* segment;
  };
  std::vector<Sampled> sampled_;
  std::vector<StridedView> samples_;  // Where they are in live memory.
  std::optional<Gathered> fingerprints_;
};

}  // namespace shardkeep
