// Renaming, for a store that can only copy and remove.
#pragma once

#include "store/client.h"

namespace shardkeep {

// Renames an object or a folder. Everything is copied, within the store, before anything is
// removed. The files from which readers start are the last to appear and the first to go. So an
// interruption leaves a complete checkpoint under one name or both, and no partial one that looks
// complete. Returns false if `from` is not there.
bool relocate(const std::shared_ptr<Client>& client, const std::string& from,
              const std::string& to);

}  // namespace shardkeep
