#include "formats/hf/record.h"

#include "base/json.h"
#include "catalog/attachments.h"
#include "catalog/spec_json.h"
#include "formats/hf/ask_python.h"
#include "formats/hf/lora.h"

namespace shardkeep::hf {
namespace {

constexpr const char* kAskTransformers = R"(import transformers
from shardkeep._frameworks.torch.pretrained.ask import main
main())";

std::set<std::string> names_in_model(const Json& keys) {
  std::set<std::string> names;
  for (const Json& key : keys) names.insert(name_in_model(key));
  return names;
}

Record record_from(const Json& json) {
  const auto list = [&](const char* key) { return json.value(key, Json::array()); };
  const auto object = [&](const char* key) { return json.value(key, Json::object_t()); };
  Record record{json.value("prefix", ""), json.value("class", "")};
  for (const auto& [key, shape] : object("shapes"))
    record.shapes[name_in_model(key)] = dims_from_json(shape);
  record.optional = names_in_model(list("optional"));
  record.unsaved = names_in_model(list("unsaved"));
  for (const auto& [alias, owner] : object("ties"))
    record.ties[name_in_model(alias)] = name_in_model(owner);
  for (const auto& [alias, owner] : record.ties) {
    if (record.ties.contains(owner))
      fail(Fault::kDamaged, "the ties of its model's record form a chain");
  }
  record.to_files = dump_json(list("to_files"));
  for (const auto& [dtype, keys] : object("fp32"))
    record.fp32[parse_dtype(dtype)] = names_in_model(keys);
  record.config_keys = dump_json(Json(object("config_keys")));
  record.older_keys = dump_json(Json(object("older_keys")));
  record.untying_keys = dump_json(Json(object("untying_keys")));
  record.from_files = dump_json(list("from_files"));
  record.ignored = names_in_model(list("ignored"));
  record.other_parts = names_in_model(list("other_parts"));
  for (const Json& one : list("adapters")) {
    record.adapters.push_back({one.at("name"), one.at("config"),
                               dump_json(one.value("to_file", Json::array())),
                               one.value("problem", ""), one.at("is_active")});
  }
  record.names = names_in_model(list("names"));
  record.remark = json.value("remark", "");
  record.to_base = dump_json(list("to_base"));
  for (const Json& key : list("trained_in_base"))
    record.trained_in_base.push_back(name_in_model(key));
  record.is_merged = json.value("is_merged", false);
  return record;
}

}  // namespace

const Attachments* attachments_of_model(const Checkpoint& checkpoint) {
  for (const Entry& entry : checkpoint.catalog.entries()) {
    if (entry.attachments && entry.name.starts_with(kModel)) return entry.attachments.get();
  }
  return nullptr;
}

std::optional<Record> take_record(const Checkpoint& source, std::vector<Entry>& weights) {
  const Attachments* files = attachments_of_model(source);
  if (files == nullptr || !files->contains(kRecordFile)) return std::nullopt;
  const auto is_others = [&](const Entry& one) {
    return one.attachments && one.attachments.get() != files;
  };
  if (std::ranges::any_of(weights, is_others)) return std::nullopt;
  const std::string text = read_attachment(source.sources, kRecordFile, files->at(kRecordFile));
  Record record = interpreting(source.path, [&] { return record_from(parse_json(text)); });
  const std::string start = name_in_model(record.prefix);
  const auto is_within = [&](const Entry& one) { return one.name.starts_with(start); };
  if (std::ranges::all_of(weights, is_within)) {
    for (Entry& weight : weights) weight.name.replace(0, start.size(), kModel);
    find_ties(weights);
  } else if (std::ranges::any_of(weights, [](const Entry& one) { return !one.attachments; }) &&
             std::ranges::any_of(weights, is_within) && !record.prefix.empty()) {
    return std::nullopt;
  }
  return record;
}

Answer ask_transformers(const std::string& config, const std::vector<Entry>& weights,
                        bool are_files, const IoOptions& io) {
  Json question = {{"config", valid_utf8(config)}, {"are_files", are_files}};
  Json& from_adapter = question["from_adapter"] = Json::array();
  Json& shapes = question["shapes"];
  for (const Entry& weight : weights) {
    const Dims& shape = weight.spec().shape;
    const std::string key = key_in_model(weight.name);
    shapes[key] = std::vector<int64_t>(shape.begin(), shape.end());
    if (is_from_adapter(weight)) from_adapter.push_back(key);
  }
  PythonReply reply = ask_python(kAskTransformers, dump_json(question), io);
  Answer answer;
  const auto read_answer = [&] {
    const Json json = parse_json(reply.output);
    answer.problem = printable(json.value("problem", ""));
    answer.is_misfit = json.value("is_misfit", false);
    if (answer.problem.empty()) answer.record = record_from(json);
  };
  if (reply.problem.empty()) {
    if (const auto failure =
            capture_error([&] { interpreting("the answer of transformers", read_answer); }))
      reply.problem = failure->what();
  }
  if (!reply.problem.empty())
    answer.problem = reply.problem + ". SHARDKEEP_PYTHON can name a Python that has transformers";
  return answer;
}

}  // namespace shardkeep::hf
