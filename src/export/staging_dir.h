// The hidden folder of a conversion: its draft, and the receipts by which the next resumes it.
#pragma once

#include "export/conversion.h"

namespace shardkeep {

class StagingDir {
 public:
  // For the ranks but 0, to which that has told the name.
  StagingDir(Store& store, std::string path) : store_(store), path_(std::move(path)) {}

  // Takes over the one in `home` that an interrupted conversion with this fingerprint has left, or
  // makes a new one. Removes the others for this destination. Fails if one is in use.
  StagingDir(const Conversion& conversion, const std::string& home, uint64_t fingerprint);

  const std::string& path() const { return path_; }
  std::string draft() const { return join_path(path_, "draft"); }
  bool is_taken_over() const { return is_taken_over_; }

  // Held while a rank writes, so that it is not taken over from under one that outlives rank 0.
  std::unique_ptr<Lock> lock_for_writing() const;

  // Thread-safe. A receipt may be lost, which only costs the work that it stands for.
  void add_receipt(std::string_view text) const;
  std::vector<std::string> receipts() const;

  // To be called before these of the draft's names are moved out, in this order. From then on it
  // may be the only whole copy, so a failure leaves it.
  void begin_moving(const std::vector<std::string>& names);
  // Takes back what a conversion that was interrupted while moving has put into its destination.
  static void undo_moving(const Conversion& conversion);

  // After a failure. Returns whether it was worth keeping.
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
