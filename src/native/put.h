// Makes small files appear whole.
#pragma once

#include <functional>

#include "native/names.h"
#include "store/store.h"

namespace shardkeep::native {

struct PutOptions {
  std::string
      temporary_folder;  // The folder for the draft, which is named after the rank and the attempt.
  int rank = 0;
  Attempt attempt;
  Sync sync = Sync::kYes;
  Replace replace = Replace::kNo;
  // Called once the draft is written. It may fail, and then nothing is put.
  std::function<void(const std::string& temporary)> last_check;
};

// Makes a small file appear whole. Returns false if it is there, and is not to be replaced.
bool put(Store& store, const std::string& path, std::string_view text, const PutOptions& how);

// Makes a receipt or a marker appear whole. It need not outlive a power cut, so it is not synced.
void publish(Store& store, const std::string& folder, const FileName& name, std::string_view text);

}  // namespace shardkeep::native
