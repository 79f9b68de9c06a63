#include "native/put.h"

namespace shardkeep::native {

bool put(Store& store, const std::string& path, std::string_view text, const PutOptions& how) {
  const auto number = static_cast<int>(Attempt::first().job % INT32_MAX);
  const std::string temporary =
      FileName{Role::kTemporary, how.rank, how.attempt, number}.in(how.temporary_folder);
  PlaceOptions place_options{temporary, how.sync, how.replace};
  if (how.last_check) place_options.last_check = [&] { how.last_check(temporary); };
  return store.place(path, text, place_options);
}

void publish(Store& store, const std::string& folder, const FileName& name, std::string_view text) {
  put(store, name.in(folder), text, {folder, name.rank, name.attempt, Sync::kNo, Replace::kYes});
}

}  // namespace shardkeep::native
