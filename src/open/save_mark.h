// Tells whether the copies of a file are from one save, where a system writes that file on every
// machine, and with facts of the machine or of the rank in it.
#pragma once

#include "store/store.h"

namespace shardkeep {

// A digest of what is alike in all copies from one save. Nothing if that is every byte.
std::optional<uint64_t> save_mark(const std::shared_ptr<Store>& store, const std::string& path);

}  // namespace shardkeep
