#include "export/fingerprint.h"

#include <set>

#include "base/wire.h"
#include "kernels/checksum.h"

namespace shardkeep {
namespace {

std::optional<uint64_t> own_stamp_of(const Conversion& conversion, const Checkpoint& source) {
  Store& store = *conversion.store;
  // A native checkpoint's identity is unique, and none of its files is ever rewritten.
  if (source.format == "shardkeep") return 0;
  std::set<std::string> paths;
  for (const Source& file : source.sources.files) {
    if (file.is_file()) paths.insert(file.path);
  }
  // An index, which says where the tensors are, need not be among the sources.
  if (store.status(source.path).value_or(FileStatus()).is_folder) {
    for (const std::string& name : store.list(source.path))
      paths.insert(join_path(source.path, name));
  }
  uint64_t stamp = checksum(store.canonical(source.path));
  for (const std::string& path : paths) {
    conversion.io.check();
    std::optional<FileStatus> status;
    if (!ignore_errors([&] { status = store.status(path); })) return std::nullopt;
    if (!status || status->is_folder) continue;
    if (status->stamp == 0) return std::nullopt;
    stamp = mix(stamp, status->stamp);
  }
  return stamp;
}

}  // namespace

uint64_t fingerprint_of(const Conversion& conversion, std::span<const Output> outputs) {
  const Checkpoint& source = *conversion.source;
  WireWriter out;
  out.put_text(SHARDKEEP_VERSION);
  out.put_text(conversion.recipe);
  out.put_text(conversion.dtype ? name_of(*conversion.dtype) : "");
  out.put_list(std::array{conversion.tp, conversion.pp, conversion.ep});
  out.put_text(source.format);
  out.put_text(source.identity);
  for (const auto& ingredient : source.ingredients) out.put_text(ingredient->identity);
  out.put_text(source.guide ? source.guide->text(true) : "");
  for (const auto& [name, size] : source.sizes) {
    out.put_text(name);
    out.put(size);
  }
  for (const Source& file : source.sources.files) {
    out.put_text(file.is_file() ? file_name_of(file.path) : "");
    out.put(file.size);
  }
  for (const Entry& entry : source.catalog.entries()) {
    out.put_text(entry.name);
    out.put_text(entry.tied_to);
    out.put_text(entry.history);
    out.put_list(entry.spec().shape);
    out.put(static_cast<int>(entry.spec().dtype));
  }
  for (const Output& output : outputs) {
    out.put_text(output.name);
    out.put(output.size);
    out.put(static_cast<int64_t>(output.digest));
  }
  return checksum(out.take());
}

std::optional<uint64_t> stamp_of(const Conversion& conversion) {
  std::optional<uint64_t> stamp = own_stamp_of(conversion, *conversion.source);
  for (const auto& ingredient : conversion.source->ingredients) {
    const std::optional<uint64_t> other = own_stamp_of(conversion, *ingredient);
    stamp = stamp && other ? std::optional(mix(*stamp, *other)) : std::nullopt;
  }
  return stamp;
}

}  // namespace shardkeep
