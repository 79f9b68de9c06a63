// The ranks of a job, as the library needs them.
#pragma once

#include <cstdint>
#include <span>

#include "shardkeep/error.h"

namespace shardkeep::v1 {

// Implement it with the job's own means, such as an MPI communicator that nothing else uses.
//
// A call that is said to be collective must be made by all ranks of the group, in the same order
// and with the same path and options. What fails on one rank then throws on all.
//
// The library calls a Group only during a collective call, on the thread that made it, and never
// deletes one.
class SHARDKEEP_EXPORT Group {
 public:
  virtual ~Group() = default;

  // From 0 to size() - 1. Neither ever changes.
  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Replaces each word with its sum over all ranks, modulo 2^64, as MPI_Allreduce does with
  // MPI_IN_PLACE, MPI_UINT64_T and MPI_SUM. All ranks give the same number of words.
  //
  // The library waits for as long as this does. To give up on a rank, throw a std::exception: the
  // call then fails with an Error of kind kTimeout that has its message.
  virtual void sum(std::span<uint64_t> words) = 0;
};

}  // namespace shardkeep::v1
