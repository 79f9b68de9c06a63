// The shardkeep program: its arguments and its exit status.
#pragma once

#include "store/store.h"

namespace shardkeep::cli {

// All paths that the arguments give are in `store`. `program` is the path of the executable.
int run_program(std::shared_ptr<Store> store, std::string program, int argc, char** argv);

}  // namespace shardkeep::cli
