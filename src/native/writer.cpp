#include "native/writer.h"

#include "engine/write.h"
#include "kernels/checksum.h"
#include "native/index_file.h"
#include "plan/index.h"

namespace shardkeep::native {
namespace {

std::string stored_form(std::span<const uint64_t> checksums) {
  return {reinterpret_cast<const char*>(checksums.data()), checksums.size_bytes()};
}

// Returns the checksums of its blocks, as they are stored.
std::string write_data(Store& store, const std::string& path, const Payload::File& file,
                       const IoOptions& io) {
  if (const auto* present = std::get_if<Present>(&file.content))
    return stored_form(present->checksums);
  const auto out = store.create(path, file.size, FileUse::kBulk);
  std::string checksums;
  if (const auto* in_memory = std::get_if<InMemory>(&file.content)) {
    write_from_memory(*out, in_memory->data, file.size, io);
    checksums = stored_form(in_memory->checksums);
  } else {
    checksums = stored_form(write_from_fill(*out, std::get<Fill>(file.content), file.size, io));
  }
  out->finish();
  return checksums;
}

// Returns the stored checksums if the file could be linked, and otherwise nothing.
std::optional<std::string> link_data(const std::string& path, const Payload::File& file,
                                     const Linker& link) {
  const auto* in_memory = std::get_if<InMemory>(&file.content);
  if (!link || in_memory == nullptr || file.number < kFirstFrozenFile) return std::nullopt;
  std::string checksums = stored_form(in_memory->checksums);
  if (!link(path, {in_memory->data, static_cast<size_t>(file.size)}, checksum(checksums)))
    return std::nullopt;
  return checksums;
}

}  // namespace

RankRecord write_rank(Store& store, const std::string& folder, const Attempt& attempt,
                      const Payload& payload, const IoOptions& io, const Linker& link) {
  RankRecord record{payload.rank, {}, TextRecord::of(payload.values), {}};
  std::string meta;
  for (const Payload::File& file : payload.files) {
    const std::string path = FileName{Role::kData, payload.rank, attempt, file.number}.in(folder);
    const auto linked = link_data(path, file, link);
    const std::string checksums = linked ? *linked : write_data(store, path, file, io);
    record.data.push_back(
        {file.number, file.size, file.header_size, checksum(checksums), linked.has_value()});
    meta += checksums;
  }
  meta += payload.values;
  write_text(store, FileName{Role::kMeta, payload.rank, attempt}.in(folder), meta, Sync::kYes);
  if (payload.rank == 0) {
    write_text(store, FileName{Role::kIndex, 0, attempt}.in(folder), payload.index, Sync::kYes);
    record.index = TextRecord::of(payload.index);
    record.version = version_needed_by(payload.index);
  }
  store.sync_folder(folder);
  return record;
}

}  // namespace shardkeep::native
