#include "native/keys.h"

#include "base/error.h"
#include "base/text.h"
#include "native/index_file.h"
#include "tensor/names.h"

namespace shardkeep::native {

Keys keys_of(const Index& index) {
  std::vector<bool> is_tensor(index.names.size());
  for (const Family& family : index.families) {
    for (const uint32_t id : family.members) is_tensor[id] = family.spec.kind == Kind::kTensor;
  }
  for (const Tie& tie : index.ties) is_tensor[tie.alias] = is_tensor[tie.owner];
  Keys keys;
  for (size_t id = 0; id < index.names.size(); ++id) {
    bool& has_tensor = keys[std::string(top_level_key(index.names[id]))];
    has_tensor = has_tensor || is_tensor[id];
  }
  return keys;
}

Keys read_keys(Store& store, const std::string& folder, const Manifest& manifest) {
  if (!manifest.keys.empty()) return manifest.keys;
  const std::string path = FileName{Role::kIndex, 0, manifest.attempt}.in(folder);
  const TextRecord& record = manifest.ranks.at(0).index;
  const std::string text = read_text(store, path, record.size);
  if (TextRecord::of(text).digest != record.digest)
    fail(Fault::kDamaged, "{} is damaged: it fails its checksum", quote(path));
  return keys_of(decode_index(text, manifest.world_size, path));
}

}  // namespace shardkeep::native
