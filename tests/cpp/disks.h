// Machines that each have a disk of their own, with the same folder at different paths.
#pragma once

#include "fault_store.h"
#include "support.h"

namespace shardkeep::testing {

// Its files have stamps, by which ranks see that they share one.
class Disk : public FaultStore {
 public:
  std::optional<FileStatus> status(const std::string& path) override {
    auto found = FaultStore::status(path);
    if (found) found->stamp = 1;
    return found;
  }
};

using Disks = std::vector<std::shared_ptr<Disk>>;

inline Disks empty_disks(size_t count) {
  Disks disks(count);
  std::ranges::generate(disks, [] { return std::make_shared<Disk>(); });
  return disks;
}

inline std::string folder_on(size_t machine) { return fmt::format("/mnt/disk-{}", machine); }

inline void put_file(Store& store, const std::string& path, std::string_view bytes) {
  make_folders(store, parent_of(path));
  store.remove(path);
  write_text(store, path, bytes, Sync::kNo);
}

// `seating` has each rank's machine. Returns each rank's error, which is empty if it has none.
inline std::vector<std::string> errors_on(const std::vector<size_t>& seating,
                                          const std::function<void(size_t machine, Group&)>& work,
                                          const Network& network = {}) {
  std::vector<std::string> errors(seating.size());
  run_ranks(
      static_cast<int>(seating.size()),
      [&](const std::shared_ptr<Group>& group) {
        const auto rank = static_cast<size_t>(group->rank());
        errors[rank] = error_of([&] { work(seating[rank], *group); });
      },
      network);
  return errors;
}

}  // namespace shardkeep::testing
