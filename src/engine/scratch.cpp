#include "engine/scratch.h"

#include <random>

#include "base/error.h"
#include "kernels/checksum.h"

namespace shardkeep {
namespace {

constexpr size_t kNoteHead = 16;

std::string note_head(std::string_view text) { return fmt::format("{:016x}", checksum(text)); }

}  // namespace

std::string random_word() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

void write_note(Store& store, const std::string& path, std::string_view text) {
  write_text(store, path, note_head(text).append(text), Sync::kNo);
}

std::optional<std::string> read_note(Store& store, const std::string& path, int64_t most) {
  std::string note;
  if (!passes([&] { note = read_text(store, path, most); }) || note.size() < kNoteHead)
    return std::nullopt;
  std::string text = note.substr(kNoteHead);
  return note.starts_with(note_head(text)) ? std::optional(std::move(text)) : std::nullopt;
}

void remove_tree(Store& store, const std::string& path) {
  const auto status = store.status(path);
  if (!status || !status->is_folder || status->is_link) return store.remove(path);
  for (const std::string& name : store.list(path)) remove_tree(store, join_path(path, name));
  store.remove_folder(path);
}

}  // namespace shardkeep
