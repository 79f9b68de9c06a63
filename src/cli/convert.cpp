// shardkeep convert: a checkpoint in another format.
#include "tools/convert.h"

#include "base/wire.h"
#include "cli/commands.h"
#include "cli/output.h"
#include "cli/progress.h"
#include "cli/split.h"
#include "cli/table.h"
#include "export/resumable_writer.h"
#include "formats/hf/adapters.h"
#include "formats/paddle/static_names.h"
#include "tools/merge_adapter.h"

namespace shardkeep::cli {

namespace {

std::string format_for(const std::string& destination) {
  for (const Format& format : formats()) {
    for (const std::string_view suffix : format.suffixes) {
      if (!suffix.empty() && destination.ends_with(suffix)) return std::string(format.name);
    }
  }
  return "shardkeep";
}

OrderedJson dry_run_json(const std::vector<DryRunRow>& rows) {
  OrderedJson written = OrderedJson::array();
  OrderedJson left_out = OrderedJson::array();
  for (const auto& [name, spec, history, is_gap] : rows) {
    if (!spec) left_out.push_back({{"name", name}, {"why", history}, {"stops_conversion", is_gap}});
    if (!spec) continue;
    written.push_back({{"name", name},
                       {"dtype", name_of(spec->dtype)},
                       {"shape", std::vector<int64_t>(spec->shape.begin(), spec->shape.end())},
                       {"how", history}});
  }
  return {{"tensors", std::move(written)}, {"left_out", std::move(left_out)}};
}

void print_dry_run(const std::vector<DryRunRow>& rows) {
  Table written({"tensor", "dtype", "shape", "how"});
  Table left_out({"left out", "because"});
  for (const auto& [name, spec, history, is_gap] : rows) {
    spec ? written.add({name, std::string(name_of(spec->dtype)), to_string(spec->shape), history})
         : left_out.add({name, history.substr(0, history.find(". "))});
  }
  fmt::print("a dry run: nothing is written\n");
  written.print();
  left_out.print();
}

// From "N" or "GLOB=N".
CopyChoices::value_type parse_copy_choice(const std::string& text) {
  const size_t sign = text.rfind('=');
  const bool has_glob = sign != std::string::npos;
  const auto number = parse_digits(has_glob ? text.substr(sign + 1) : text);
  if (!number || *number > INT32_MAX || sign == 0) {
    fail(Fault::kInvalid, "--copies takes N or GLOB=N, as in 'model/*.bias=0', not {}",
         quote(text));
  }
  return {has_glob ? text.substr(0, sign) : "*", static_cast<int>(*number)};
}

// What shapes the source on its way to the conversion.
std::string recipe_of(const ConvertArguments& arguments, const GuideOptions& guide_options) {
  WireWriter out;
  for (const auto* words : {&arguments.only, &arguments.renames, &arguments.copies}) {
    out.put(std::ssize(*words));
    for (const std::string& word : *words) out.put_text(word);
  }
  out.put(arguments.merge_adapter ? 1 : 0);
  out.put(guide_options.reverse ? 1 : 0);
  out.put_text(guide_options.guide ? guide_options.guide->text : "");
  for (const auto& [name, size] : guide_options.settings) {
    out.put_text(name);
    out.put(size);
  }
  return out.take();
}

// A guide applies to the merged model, and not to the adapter.
Checkpoint open_merged(const ConvertArguments& arguments, Conversion& conversion,
                       GuideOptions guide_options, const IoOptions& io) {
  MergeOptions options{.base = arguments.base, .dtype = conversion.dtype, .io = io};
  if (hf::is_adapter_config(*conversion.store, conversion.config)) {
    options.adapter_config = std::exchange(conversion.config, "");
    guide_options.config_path.clear();
  }
  options.config = conversion.config;
  GuideOptions as_saved;
  as_saved.target_naming = GuideOptions::kOwnNames;
  as_saved.copies = std::exchange(guide_options.copies, {});
  as_saved.allowed = guide_options.allowed;
  Checkpoint merged = merge_adapter(
      conversion.store, open_checkpoint(conversion.store, arguments.source, as_saved), options);
  apply_guide(*conversion.store, merged, guide_options);
  return merged;
}

Status convert_with(const ConvertArguments& arguments, const Common& common,
                    const std::shared_ptr<FileRendezvous>& rendezvous) {
  const auto start = Clock::now();
  const std::string format =
      arguments.format.empty() ? format_for(arguments.destination) : arguments.format;
  Selection selection{arguments.only, {}};
  for (const std::string& rule : arguments.renames)
    selection.renames.push_back(Rename::parse(rule));
  ProgressBar bar("converting", rendezvous->leads());
  int64_t bytes = 0;
  Conversion conversion;
  if (!arguments.dtype.empty()) conversion.dtype = parse_dtype(arguments.dtype);
  if (!arguments.max_shard_size.empty())
    conversion.max_shard_size = parse_bytes(arguments.max_shard_size);
  if (conversion.max_shard_size == 0) fail(Fault::kInvalid, "--max-shard-size must not be 0");
  conversion.config = common.guide.config;
  conversion.tp = static_cast<int>(arguments.tp);
  conversion.pp = static_cast<int>(arguments.pp);
  conversion.ep = static_cast<int>(arguments.ep);
  conversion.stage_layers = arguments.stage_layers;
  conversion.store = common.store;
  GuideOptions guide_options =
      guide_options_of(common.guide, writable_format(format).target_naming);
  for (const std::string& text : arguments.copies)
    guide_options.copies.push_back(parse_copy_choice(text));
  Checkpoint source = select(
      arguments.merge_adapter ? open_merged(arguments, conversion, guide_options, common.io)
                              : open_checkpoint(conversion.store, arguments.source, guide_options),
      selection);
  if (!arguments.names_from.empty()) {
    if (format != "paddle-dist") fail(Fault::kInvalid, "--names-from is only for --to paddle-dist");
    source = paddle::with_static_names_of(std::move(source),
                                          open_checkpoint(conversion.store, arguments.names_from));
  }
  conversion.source = &source;
  conversion.path = arguments.destination;
  conversion.replace = arguments.force ? Replace::kYes : Replace::kNo;
  conversion.io = bar.attach(common.io);
  conversion.rendezvous = rendezvous;
  conversion.recipe = recipe_of(arguments, guide_options);
  conversion.log = [&](Level, const std::string& message) {
    if (!rendezvous->leads()) return;
    bar.clear();
    fmt::print(stderr, "shardkeep: {}\n", message);
  };
  if (arguments.dry_run) {
    const std::vector<DryRunRow> rows = shardkeep::dry_run(conversion, format);
    common.json ? print_json(dry_run_json(rows)) : print_dry_run(rows);
    return std::ranges::any_of(rows, &DryRunRow::is_gap) ? kTrouble : kSuccess;
  }
  conversion.announce = [&](int64_t total) {
    bytes = total;
    bar.start(total / rendezvous->size());
  };
  shardkeep::convert(conversion, format);
  bar.clear();
  if (!rendezvous->leads()) return kSuccess;

  if (common.json) {
    print_json({{"source", source.ingredients.empty() ? source.path : source.ingredients[0]->path},
                {"destination", conversion.path},
                {"format", format},
                {"bytes", bytes},
                {"seconds", seconds_since(start)}});
  } else {
    fmt::print("wrote {} to {} ({}) in {:.1f} s\n", format_bytes(bytes), printable(conversion.path),
               format, seconds_since(start));
  }
  return kSuccess;
}

}  // namespace

Status convert(const ConvertArguments& arguments, const Common& common) {
  if (common.split.is_on && !takes_chunks(arguments.destination)) {
    fail(Fault::kInvalid,
         "--split cannot write to a URL, as several processes cannot write one object. Leave it "
         "out, or convert to a shared folder and copy that");
  }
  return with_rendezvous("convert", arguments.destination, common,
                         [&](const Common& own, const auto& rendezvous) {
                           return convert_with(arguments, own, rendezvous);
                         });
}

}  // namespace shardkeep::cli
