// Whether an agent outlives its job: by a real crash, and by what surrounds the job.
#pragma once

#include "doctor/finding.h"
#include "engine/io_options.h"

namespace shardkeep::doctor {

// `program` is the shardkeep program, whose `doctor RUN --crash` calls `save_and_crash`.
void check_agent(const std::string& program, const std::string& shared_memory, const IoOptions& io,
                 const Note& note);

// Saves a step of a new run to memory, and kills this process.
void save_and_crash(const std::string& program, const std::string& run,
                    const std::string& shared_memory);

}  // namespace shardkeep::doctor
