#include "native/put.h"

namespace shardkeep::native {

bool put(Store& store, const std::string& path, std::string_view text, const Placing& how) {
  const auto number = static_cast<int>(Attempt::first().job % INT32_MAX);
  const std::string draft = FileName{Role::kDraft, how.rank, how.attempt, number}.in(how.drafts);
  Arrival arrival{draft, how.sync, how.replace};
  if (how.last_check) arrival.last_check = [&] { how.last_check(draft); };
  return store.place(path, text, arrival);
}

void publish(Store& store, const std::string& folder, const FileName& name, std::string_view text) {
  put(store, name.in(folder), text, {folder, name.rank, name.attempt, Sync::kNo, Replace::kYes});
}

}  // namespace shardkeep::native
