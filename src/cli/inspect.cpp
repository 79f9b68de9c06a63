// shardkeep inspect: what a checkpoint holds, and which steps a run has.
#include <set>

#include "cli/commands.h"
#include "cli/inspection.h"
#include "cli/output.h"
#include "cli/table.h"
#include "open/formats.h"
#include "tools/layout.h"
#include "tools/literal.h"
#include "tools/verify.h"

namespace shardkeep::cli {
namespace {

// A damaged value is no reason to show nothing.
std::optional<std::string> json_of(const Item& item) {
  std::string json;
  return passes([&] { json = item.json(); }) ? std::optional(json) : std::nullopt;
}

OrderedJson checkpoint_json(const Checkpoint& checkpoint) {
  OrderedJson tensors = OrderedJson::array();
  OrderedJson values = OrderedJson::array();
  int64_t bytes = 0;
  for (const Listed& listed : list_items(checkpoint.catalog, checkpoint.world_size)) {
    const Spec& spec = *listed.item.spec;
    OrderedJson json = {{"name", listed.name}};
    if (spec.kind == Kind::kTensor) {
      const Cuts cuts = cuts_of(listed);
      json.update({{"dtype", name_of(spec.dtype)},
                   {"shape", std::vector<int64_t>(spec.shape.begin(), spec.shape.end())},
                   {"bytes", spec.bytes()},
                   {"pieces", cuts.pieces},
                   {"layout", cuts.text}});
      if (spec.training_dtype) json["training_dtype"] = name_of(*spec.training_dtype);
      if (listed.entry->tied_to.empty()) bytes += spec.bytes();
    } else if (const auto text = json_of(listed.item)) {
      json["value"] = interpreting(checkpoint.path, [&] { return parse_json<OrderedJson>(*text); });
    }
    if (!listed.entry->tied_to.empty()) json["tied_to"] = listed.entry->tied_to;
    (spec.kind == Kind::kTensor ? tensors : values).push_back(std::move(json));
  }
  OrderedJson notes = OrderedJson::array();
  for (const Note& note : checkpoint.notes) notes.push_back(note.text);
  return {{"path", checkpoint.path},
          {"format", checkpoint.format},
          {"step", or_null(checkpoint.step)},
          {"world_size", checkpoint.world_size},
          {"tensor_bytes", bytes},
          {"stored_bytes", stored_bytes(checkpoint)},
          {"notes", std::move(notes)},
          {"tensors", std::move(tensors)},
          {"values", std::move(values)}};
}

void print_checkpoint(const Checkpoint& checkpoint) {
  const std::vector<Listed> items = list_items(checkpoint.catalog, checkpoint.world_size);
  Table tensors({"tensor", "dtype", "shape", ">size", "layout"});
  Table values({"value", "content"});
  int64_t shared_values = 0;
  for (const Listed& listed : items) {
    const Spec& spec = *listed.item.spec;
    if (spec.kind == Kind::kTensor) {
      tensors.add({listed.name, std::string(name_of(spec.dtype)), to_string(spec.shape),
                   format_bytes(spec.bytes()), cuts_of(listed).text});
    } else if (listed.entry->tied_to.empty()) {
      values.add({listed.name, glimpse_of(listed.item)});
    } else {
      ++shared_values;
    }
  }
  for (const auto& [what, fact] : facts_of(checkpoint, items))
    fmt::print("{:12}{}\n", what, printable(fact));
  Table groups({"group", ">tensors", ">values", ">size"});
  for (const GroupTotal& total : totals_by_group(items)) {
    groups.add({total.key, std::to_string(total.tensors), std::to_string(total.values),
                format_bytes(total.bytes)});
  }
  groups.print();
  tensors.print();
  values.print();
  if (shared_values > 0) {
    fmt::print("and {} with the same content as one of these\n", count_of(shared_values, "value"));
  }
}

OrderedJson steps_json(const std::vector<StepSurvey>& steps) {
  OrderedJson json = OrderedJson::array();
  for (const StepSurvey& step : steps) {
    json.push_back({{"step", step.step},
                    {"folder", step.folder},
                    {"state", step.state},
                    {"rescued", step.rescued},
                    {"non_finite", or_null(step.non_finite)},
                    {"metrics", step.metrics},
                    {"world_size", or_null(step.world_size)},
                    {"stored_bytes", or_null(step.bytes)},
                    {"problem", or_null(step.problem)}});
  }
  return json;
}

void print_steps(const std::string& path, const std::vector<StepSurvey>& steps) {
  fmt::print("run  {}\n", printable(path));
  Table table({">step", "state", ">ranks", ">size", ""});
  for (const StepSurvey& step : steps) {
    table.add({std::to_string(step.step), step.state,
               step.world_size ? std::to_string(*step.world_size) : "",
               step.bytes ? format_bytes(*step.bytes) : "", notes_on(step)});
  }
  table.print();
}

}  // namespace

std::vector<std::pair<std::string, std::string>> facts_of(const Checkpoint& checkpoint,
                                                          std::span<const Listed> items) {
  std::vector<std::pair<std::string, std::string>> facts = {{"checkpoint", checkpoint.path},
                                                            {"format", checkpoint.format}};
  if (checkpoint.step) facts.emplace_back("step", std::to_string(*checkpoint.step));
  facts.emplace_back("saved by", count_of(checkpoint.world_size, "rank"));
  facts.emplace_back("stored", fmt::format("{} in {}", format_bytes(stored_bytes(checkpoint)),
                                           count_of(stored_files(checkpoint), "data file")));
  std::set<std::string_view> training_dtypes;
  for (const Listed& listed : items) {
    if (const auto dtype = listed.item.spec->training_dtype)
      training_dtypes.insert(name_of(*dtype));
  }
  for (const std::string_view dtype : training_dtypes) {
    facts.emplace_back("trained in",
                       fmt::format("{}; the weights here are the master copies", dtype));
  }
  for (const Note& note : checkpoint.notes) facts.emplace_back("note", note.text);
  return facts;
}

std::string notes_on(const StepSurvey& step) {
  std::string notes = step.problem.empty() && step.rescued ? "rescued" : step.problem;
  if (!step.non_finite.empty())
    notes += fmt::format("{}NaN or Inf in {}", notes.empty() ? "" : "  ", step.non_finite);
  for (const auto& [name, value] : step.metrics)
    notes += fmt::format("{}{}={:g}", notes.empty() ? "" : "  ", name, value);
  return notes;
}

std::string glimpse_of(const Item& value) {
  const auto json = json_of(value);
  return json ? python_literal(*json, 100) : "(damaged)";
}

Status inspect(const std::string& path, bool html, const Common& common) {
  const auto& store = common.store;
  Inspection found{path, survey_run(*store, path)};
  try {
    GuideOptions guide_options = guide_options_of(common.guide);
    guide_options.copies = {{"*", 0}};
    found.checkpoint = open_checkpoint(store, path, guide_options);
  } catch (const Error& error) {
    if (found.steps.empty()) throw;
    found.failure = error;
  }
  if (html) {
    print_page(found);
  } else if (common.json) {
    OrderedJson json =
        found.checkpoint ? checkpoint_json(*found.checkpoint) : OrderedJson::object();
    if (!found.steps.empty()) json["steps"] = steps_json(found.steps);
    if (found.failure) json["error"] = found.failure->what();
    print_json(json);
  } else {
    if (!found.steps.empty()) print_steps(path, found.steps);
    if (!found.steps.empty() && found.checkpoint) fmt::print("\n");
    if (found.checkpoint) print_checkpoint(*found.checkpoint);
  }
  if (found.failure) fmt::print(stderr, "shardkeep: {}\n", found.failure->what());
  return found.failure ? kTrouble : kSuccess;
}

}  // namespace shardkeep::cli
