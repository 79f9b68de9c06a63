#include "catalog/attachments.h"

#include "base/error.h"
#include "base/text.h"
#include "catalog/limits.h"
#include "engine/read.h"

namespace shardkeep {
namespace {

// No key of a state can give a part that starts so.
constexpr std::string_view kAttachedMark = "/@attached:";

// The longest common start that ends with a separator.
std::string common_prefix(const std::string& a, const std::string& b) {
  const std::string common(a.begin(), std::ranges::mismatch(a, b).in1);
  return common.substr(0, common.find_last_of("/.") + 1);
}

}  // namespace

std::string attachment_name(std::string_view prefix, std::string_view file) {
  const size_t slash = prefix.rfind('/');
  return fmt::format("{}{}{}/{}", prefix.substr(0, slash), kAttachedMark, prefix.substr(slash + 1),
                     escape_key(file));
}

void take_attachments(std::vector<Entry>& entries) {
  std::map<std::string, Attachments> by_prefix;
  std::erase_if(entries, [&](const Entry& entry) {
    const size_t mark = entry.name.find(kAttachedMark);
    if (mark == std::string::npos) return false;
    const std::string rest = entry.name.substr(mark + kAttachedMark.size());
    const size_t slash = rest.find('/');
    const Spec& spec = entry.spec();
    if (slash == std::string::npos || spec.kind != Kind::kTensor || spec.dtype != DType::kUInt8)
      fail(Fault::kDamaged, "{} is no file of a model", quote(entry.name));
    by_prefix[entry.name.substr(0, mark + 1) + rest.substr(0, slash)].emplace(
        unescape_key(rest.substr(slash + 1)), entry.item);
    return true;
  });
  for (auto& [prefix, files] : by_prefix) {
    const auto shared = std::make_shared<const Attachments>(std::move(files));
    for (Entry& entry : entries) {
      if (entry.name.starts_with(prefix)) entry.attachments = shared;
    }
  }
}

void list_attachments(std::vector<Entry>& entries) {
  std::vector<std::pair<std::shared_ptr<const Attachments>, std::string>> models;
  for (const Entry& entry : entries) {
    if (!entry.attachments) continue;
    auto model = std::ranges::find(models, entry.attachments, [](auto& one) { return one.first; });
    if (model == models.end()) model = models.emplace(model, entry.attachments, entry.name);
    model->second = common_prefix(model->second, entry.name);
  }
  for (const auto& [files, prefix] : models) {
    // After a rename, a model's names may have nothing in common, or all with another's.
    const auto is_alike = [&, own = &prefix](const auto& other) { return other.second == *own; };
    if (prefix.find('/') == std::string::npos || std::ranges::count_if(models, is_alike) > 1)
      continue;
    for (const auto& [file, item] : *files)
      entries.push_back({attachment_name(prefix, file), item});
  }
}

std::string read_attachment(const Sources& sources, const std::string& file, const Item& item) {
  if (item.spec->bytes() > kLargestJsonFile) {
    fail(Fault::kDamaged, "the model's {} has {}, and is larger than the limit of 100 MB",
         quote(file), format_bytes(item.spec->bytes()));
  }
  std::string bytes(static_cast<size_t>(item.spec->bytes()), '\0');
  read_region(sources, file, item, Region::of(Box::whole(item.spec->shape)), DType::kUInt8,
              reinterpret_cast<std::byte*>(bytes.data()));
  return bytes;
}

}  // namespace shardkeep
