// Copies file images from live memory into a slot: all at once, or the deferrable part later.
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

  // Copies all that is not deferrable, and takes samples of the deferrable tensors. Returns whether
  // any block is left.
  bool copy_undeferrable(int threads);
  // These three are for a single file, whose place may be found later. The first takes the samples
  // and keeps a copy of all that is not deferrable, unless that is much, and returns whether it
  // has.
  bool defer_all();
  const LiveFill& fill() const { return files_.at(0).fill; }
  void aim(std::byte* to, uint64_t* checksums);
  // Copies all that is left.
  void copy_rest(int threads);
  // Call it after both copies. Returns the id of a box whose samples have changed, in the slot or
  // in live memory. A change in the slot shows a write that has been undone since; one in live
  // memory shows a write that is still under way.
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
  struct Located {
    File* file;
    const LiveFill::Segment* segment;
  };
  void find_samples();
  void take_samples(const std::vector<Located>& stashed);

  std::vector<Located> sampled_;
  std::vector<StridedView> samples_;  // Where they are in live memory.
  std::optional<Gathered> taken_;     // At the start: the samples, and then small tensors.
};

}  // namespace shardkeep
