// Writes manifests, receipts and markers atomically.
#pragma once

#include <functional>

#include "native/names.h"
#include "store/store.h"

namespace shardkeep::native {

struct PutOptions {
  std::string temporary_folder;  // The file there is named after the rank and the attempt.
  int rank = 0;
  Attempt attempt;
  Sync sync = Sync::kYes;
  Replace replace = Replace::kNo;
  // Called once the temporary file is written. It may fail, and then nothing is put.
  std::function<void(const std::string& temporary)> last_check;
};

// Returns false if `path` exists and is not to be replaced.
bool put(Store& store, const std::string& path, std::string_view text, const PutOptions& how);

// Writes a receipt or a marker. It need not outlive a power cut, so it is not synced.
void publish(Store& store, const std::string& folder, const FileName& name, std::string_view text);

}  // namespace shardkeep::native
