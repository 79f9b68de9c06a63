#include "formats/hf/base_model.h"

#include "formats/hf/ask_python.h"
#include "formats/hf/config.h"
#include "store/url.h"

namespace shardkeep::hf {
namespace {

constexpr const char* kFindInCache = R"(import json
from huggingface_hub import try_to_load_from_cache
name, revision = json.load(sys.stdin)
path = try_to_load_from_cache(name, "config.json", revision=revision)
print(os.path.dirname(path) if isinstance(path, str) else "", end=""))";

}  // namespace

std::string base_named_in(const std::string& adapter_config) {
  return text_in(adapter_config, "/base_model_name_or_path");
}

std::string folder_of_base(Store& store, const std::string& adapter_config, const IoOptions& io) {
  std::string name = base_named_in(adapter_config);
  if (name.empty() || is_url(name)) return "";
  if (store.status(name).value_or(FileStatus()).is_folder) return name;
  const auto question = OrderedJson::array({name, setting_in(adapter_config, "revision")});
  return ask_python(kFindInCache, dump_json(question), io).output;
}

}  // namespace shardkeep::hf
