// The hidden folder of a conversion: its unfinished output, and the journal from which it resumes.
#pragma once

#include "export/conversion.h"

namespace shardkeep {

class StagingDir {
 public:
  // For the other ranks, once rank 0 has told them the name.
  StagingDir(Store& store, std::string path) : store_(store), path_(std::move(path)) {}

  // Takes over the folder in `home` that an interrupted conversion with this fingerprint has left,
  // or makes a new one. Removes the others for this destination. Fails if one is in use.
  StagingDir(const Conversion& conversion, const std::string& home, uint64_t fingerprint);

  const std::string& path() const { return path_; }
  std::string staged_output() const { return join_path(path_, "draft"); }
  bool is_taken_over() const { return is_taken_over_; }

  // A rank holds this while it writes, so that nobody takes the folder over if it outlives rank 0.
  std::unique_ptr<Lock> lock_for_writing() const;

  // Thread-safe. An entry may be lost, which only costs the work that it records.
  void add_journal_entry(std::string_view text) const;
  std::vector<std::string> journal() const;

  // Call it before moving `names` out of the staged output, in this order. From then on this folder
  // may hold the only complete copy, so a failure leaves it.
  void begin_moving(const std::vector<std::string>& names);
  // Takes back what a conversion that was interrupted while moving has put into its destination.
  static void undo_moving(const Conversion& conversion);

  // After a failure, removes the folder unless it is worth keeping. Returns whether it was kept.
  bool abandon(bool may_resume);
  void remove();

 private:
  Store& store_;
  std::string path_;
  std::unique_ptr<Lock> lock_;
  bool is_taken_over_ = false;
  bool is_moving_ = false;
};

}  // namespace shardkeep
