#include "open/apply_guide.h"

#include "catalog/builder.h"
#include "catalog/dequantize.h"
#include "catalog/quantization.h"
#include "formats/hf/config.h"
#include "formats/hf/quantization.h"
#include "guide/pads_and_ties.h"
#include "guide/review.h"
#include "guide/subjects.h"
#include "guide/translate.h"
#include "open/formats.h"
#include "open/megatron_names.h"
#include "open/megatron_settings.h"
#include "tensor/subclasses.h"

namespace shardkeep {
namespace {

bool was_saved_by_paddle(const Checkpoint& checkpoint) {
  return format_named(checkpoint.format).target_naming == GuideOptions::kPaddle ||
         std::ranges::any_of(checkpoint.catalog.entries(), [](const Entry& entry) {
           return entry.spec().type.starts_with("paddle");
         });
}

// A later conversion tells by this which way round the matrices are.
void mark_as_paddles(std::vector<Entry>& entries, bool are_paddles) {
  for (Entry& entry : entries) {
    if (entry.spec().kind != Kind::kTensor ||
        entry.spec().type.starts_with("paddle") == are_paddles)
      continue;
    const auto spec = std::make_shared<Spec>(entry.spec());
    spec->type = are_paddles ? "paddle" : "";
    entry.item.spec = spec;
  }
}

class GuideApplier {
 public:
  GuideApplier(Store& store, Checkpoint& checkpoint, const GuideOptions& guide_options)
      : checkpoint_(checkpoint),
        options_(guide_options),
        given_(guide_options.guide),
        config_(store, checkpoint, guide_options.config_path),
        deriver_(checkpoint.sources) {}

  void run() {
    std::vector<Entry> entries = checkpoint_.catalog.entries();
    parameters_ =
        checkpoint_.shards ? checkpoint_.shards->parameters() : Subjects(entries).parameters();
    read_sizes();
    choose_guide();
    const auto shards = std::exchange(checkpoint_.shards, nullptr);
    std::vector<std::string> names = parameters_;
    if (shards) entries = join(*shards, guide_, deriver_, warnings_, checkpoint_.second_copies);
    // A trainer gets back all that it has saved.
    if (checkpoint_.format != "shardkeep" ||
        (given_ && options_.target_naming != GuideOptions::kTrainer)) {
      require_dropped_zeros(entries, guide_, deriver_);
      drop(entries, guide_, warnings_);
    }
    if (given_ && checkpoint_.own_guide && !checkpoint_.own_guide->is_general) {
      for (auto& text : find_contradictions(guide_, own_, Subjects(entries).parameters()))
        distrust(std::move(text), Risk::kOtherGuide);
    }
    apply_pads_and_ties(entries, guide_, deriver_, warnings_);
    add_aliases(guide_, names);
    const auto direction = direction_for(entries);
    if (direction) {
      for (const std::string& name : Subjects(entries).parameters())
        names.push_back(guide_.canonical(name));
      require_all_parts();
      check_model_type();
      check_megatron_settings();
      for (std::string& name : take_subclasses(entries))
        warnings_.left_out.push_back(
            {std::move(name), "no guide applies to a tensor subclass", true});
      entries = translate(entries, guide_, *direction, deriver_, warnings_);
      forget_megatron_sizes(entries);
      if (is_for_paddle()) mark_as_paddles(entries, direction == Direction::kBackward);
      std::ranges::copy(Subjects(entries).parameters(), std::back_inserter(names));
    }
    const bool applies =
        direction != Direction::kForward || options_.target_naming == GuideOptions::kMegatron;
    if (direction && applies)
      apply_pads_and_ties(entries, guide_, deriver_, warnings_, Padding::kUnexpected);
    check_idle_rules(names);
    find_ties(entries);
    checkpoint_.catalog = Catalog(std::move(entries));
    checkpoint_.is_translated = direction.has_value();
    checkpoint_.drops_ties = checkpoint_.drops_ties || direction.has_value();
    if (direction == Direction::kForward) guide_ = guide_.without_renames();
    checkpoint_.guide = applies && !guide_.is_empty() ? std::make_shared<Guide>(guide_) : nullptr;
    take_notes();
  }

 private:
  // After this no tensor can be read, unless `risk` is allowed.
  void distrust(std::string text, std::optional<Risk> risk = {}) {
    checkpoint_.notes.push_back({.text = std::move(text), .is_gap = true, .risk = risk});
  }

  void check_idle_rules(const std::vector<std::string>& names) {
    const std::vector<std::string> harmful = find_harmful_idle_rules(guide_, own_, names);
    for (std::string& text : find_idle_rules(guide_, names)) {
      if (std::ranges::count(harmful, text) == 0) {
        warnings_.warnings.push_back(std::move(text));
      } else {
        distrust(text + ". Correct the rule, or end it with 'optional' if it need not apply");
      }
    }
  }

  // Models with the same names may differ in what their weights mean.
  void check_model_type() {
    const std::string type = config_.model_type();
    if (type.empty() || guide_.namings().empty() || guide_.namings()[1] == type) return;
    const auto builtin = builtin_guide(type);
    // A naming that is no built-in guide's name is not a model_type, so it cannot be compared.
    if (!builtin_guide(guide_.namings()[1]) ||
        (builtin && parse(*builtin).namings() == guide_.namings()))
      return;
    distrust(fmt::format("the config's model_type is {}, but the guide is for {}", quote(type),
                         quote(guide_.namings()[1])),
             Risk::kOtherModel);
  }

  void check_megatron_settings() {
    const auto record = config_.is_found() ? megatron_record(checkpoint_) : std::nullopt;
    const auto difference = record ? differing_setting(*record, config_.text()) : std::nullopt;
    if (!difference) return;
    distrust(fmt::format("the Megatron model's {}. Pass a config that describes it", *difference),
             Risk::kOtherModel);
  }

  void read_sizes() {
    own_sizes_ = checkpoint_.sizes;
    Sizes sizes = options_.settings;
    sizes.merge(Sizes(options_.config));
    if (options_.config.empty() && config_.is_found())
      sizes.merge(sizes_in(config_.text(), config_.path()));
    sizes.merge(checkpoint_.sizes);
    checkpoint_.sizes = std::move(sizes);
  }

  Guide parse(const GuideText& text) const {
    return Guide(text, checkpoint_.sizes, options_.settings, parameters_);
  }

  bool is_paddles() const { return was_saved_by_paddle(checkpoint_); }

  bool is_for_paddle() const {
    return !guide_.namings().empty() && guide_.namings()[0] == "paddle";
  }

  // Returns "Megatron" or "Paddle" if the conversion goes between its names and transformers'.
  std::string_view crossed_family() const {
    const bool is_megatrons = has_megatron_names(checkpoint_);
    if (options_.target_naming == GuideOptions::kMegatron) return is_megatrons ? "" : "Megatron";
    if (options_.target_naming == GuideOptions::kPaddle) return is_paddles() ? "" : "Paddle";
    if (options_.target_naming != GuideOptions::kHuggingFace) return "";
    if (is_megatrons) return "Megatron";
    return is_paddles() ? "Paddle" : "";
  }

  void choose_guide() {
    if (checkpoint_.own_guide) own_ = parse(*checkpoint_.own_guide);
    if (given_) {
      const Guide given = parse(*given_);
      checkpoint_.allowed.insert(given.allowed().begin(), given.allowed().end());
      // A guide that only allows risks does not displace a built-in one.
      if (given.is_empty() && !given.allowed().empty()) given_.reset();
    }

    const std::string_view family = crossed_family();
    if (!given_ && !family.empty() && !own_.has(Verb::kRename))
      given_ = builtin_guide((family == "Paddle" ? "paddle-" : "") + config_.model_type());
    // Paddle's files tell nothing of how their shards fit, but the config may tell the model.
    if (!given_ && checkpoint_.shards && is_paddles()) {
      if (const auto text = builtin_guide("paddle-" + config_.model_type()))
        own_ = parse(*text).without_renames();
    }
    if (given_) guide_ = parse(*given_);
    guide_.fall_back_on(own_);
    if (options_.target_naming == GuideOptions::kMegatron)
      guide_.fall_back_on(parse(builtin_guide("megatron").value_or(GuideText())));
    check_crossing(family);
    check_sizes();
  }

  void check_crossing(std::string_view family) {
    if (guide_.has(Verb::kRename)) return;
    if (family == "Paddle") {
      warnings_.doubts.emplace_back(
          Risk::kNoGuide,
          "no name changes and nothing is transposed, though the weight of a linear layer is [in, "
          "out] in Paddle and [out, in] in PyTorch. Pass a guide with --guide; `shardkeep guide` "
          "lists the built-in ones");
    } else if (family == "Megatron" && options_.target_naming == GuideOptions::kHuggingFace) {
      warnings_.doubts.emplace_back(
          Risk::kNoGuide,
          "the names stay Megatron's. For those of transformers, pass the model's config with "
          "--config, or a guide with --guide; `shardkeep guide` lists the built-in ones");
    }
  }

  void check_sizes() {
    const std::set<std::string> used(guide_.used_sizes().begin(), guide_.used_sizes().end());
    for (const auto& [name, value] : options_.settings) {
      if (!used.contains(name))
        warnings_.warnings.push_back(fmt::format("{} is set, but no guide uses it", quote(name)));
    }
    for (const auto& [name, value] : own_sizes_) {
      // A stored guide has its sizes built in, and does not tell which they were.
      const bool is_built_in =
          checkpoint_.own_guide && !checkpoint_.own_guide->is_general && own_.has(Verb::kRename);
      if ((!used.contains(name) && !is_built_in) || checkpoint_.sizes.at(name) == value) continue;
      std::string text = fmt::format("{} is given as {}, though the checkpoint says {}",
                                     quote(name), checkpoint_.sizes.at(name), value);
      if (used.contains(name) && !options_.settings.contains(name)) {
        distrust(text +
                 ". Pass this model's config, or choose the value with --set or as a "
                 "keyword of sk.Guide");
      } else {
        warnings_.warnings.push_back(std::move(text));
      }
    }
  }

  // Decides whether the guide's renames apply, and which way. A rename rule has the training
  // framework's name on its left and transformers' on its right; kForward goes from left to right.
  // Returns nothing if the names stay. The first row that fits decides:
  //
  //   the target is       and                                        the result is
  //   any                 the guide has no renames                   stay (an error with --reverse)
  //   kOwnNames                                                      stay
  //   any                 --reverse                                  backward
  //   not kHuggingFace    the guide is only the checkpoint's own     stay
  //   kTrainer            the names lean left                        stay
  //   kTrainer            the checkpoint has its own guide, and      stay
  //                       the names are level or have no `namings`
  //   kTrainer            otherwise                                  backward
  //   any                 the guide has no `namings` line            forward
  //
  // What remains is a guide with `namings`, a complete translation, which can go either way:
  //
  //   the names lean      kMegatron, kPaddle    kHuggingFace    kOtherNames
  //   left                stay                  forward         forward
  //   neither way         backward              forward         forward
  //   right               backward              stay            backward
  //   right, but Paddle   stay                  an error        an error
  //
  // Names lean to the side whose patterns match more parameters. In the last row Paddle saved the
  // weights, so they are transposed as Paddle's are, though under transformers' names.
  std::optional<Direction> direction_for(const std::vector<Entry>& entries) const {
    const GuideOptions::TargetNaming target_naming = options_.target_naming;
    if (options_.reverse && !guide_.has(Verb::kRename))
      fail(Fault::kInvalid, "there is no guide with rename rules that could be reversed");
    if (!guide_.has(Verb::kRename) || target_naming == GuideOptions::kOwnNames) return std::nullopt;
    if (options_.reverse) return Direction::kBackward;
    if (!given_ && target_naming != GuideOptions::kHuggingFace) return std::nullopt;
    int64_t leaning = leaning_left(entries, guide_);
    // A guide for Paddle may only transpose, and keep the names. Then it matters who saved them.
    if (leaning == 0 && is_for_paddle()) leaning = is_paddles() ? 1 : -1;
    if (target_naming == GuideOptions::kTrainer) {
      const bool left =
          leaning > 0 || (checkpoint_.own_guide && (leaning == 0 || guide_.namings().empty()));
      return left ? std::nullopt : std::optional(Direction::kBackward);
    }
    if (guide_.namings().empty()) return Direction::kForward;
    const bool leftwards =
        target_naming == GuideOptions::kMegatron || target_naming == GuideOptions::kPaddle;
    if (leaning == 0 && leftwards) return Direction::kBackward;
    if (leaning < 0 && is_for_paddle() && is_paddles()) {
      if (leftwards) return std::nullopt;
      fail(Fault::kInvalid,
           "{} has Paddle's weights under the names of transformers, so the guide for PaddleNLP's "
           "names does not say which are transposed. Pass one that does, such as --guide "
           "paddleformers",
           quote(checkpoint_.path));
    }
    if (leaning < 0)
      return target_naming == GuideOptions::kHuggingFace ? std::nullopt
                                                         : std::optional(Direction::kBackward);
    return leftwards ? std::nullopt : std::optional(Direction::kForward);
  }

  // Fails now if weights were left out: later errors would use names that the user has not seen.
  void require_all_parts() {
    const auto gap = std::ranges::find(warnings_.left_out, true, &LeftOut::is_gap);
    if (gap == warnings_.left_out.end() || top_level_key(gap->name) != "model") return;
    const size_t first = checkpoint_.notes.size();
    warnings_.warnings.clear();
    warnings_.doubts.clear();
    std::erase_if(warnings_.left_out, [](const LeftOut& out) { return !out.is_gap; });
    take_notes();
    throw Error(Fault::kInvalid, checkpoint_.notes.at(first).text);
  }

  void take_notes() {
    std::set<std::string> told;
    for (const std::string& warning : warnings_.warnings) {
      if (told.insert(warning).second) checkpoint_.notes.push_back({"", warning});
    }
    for (const auto& [risk, text] : warnings_.doubts) {
      if (told.insert(text).second) checkpoint_.notes.push_back({.text = text, .risk = risk});
    }
    std::vector<Note> notes;
    for (const LeftOut& out : warnings_.left_out) {
      const Note cause{std::string(top_level_key(out.name)), out.why, out.is_gap};
      auto note = std::ranges::find_if(notes, [&](const Note& other) {
        return other.key == cause.key && other.text == cause.text;
      });
      if (note == notes.end()) note = notes.insert(note, cause);
      note->names.push_back(out.name);
      checkpoint_.left_out.push_back(out);
    }
    for (Note& note : notes) {
      note.text = fmt::format("{} in {} {} left out, as {}", quote_some(note.names),
                              quote(checkpoint_.path), note.names.size() == 1 ? "is" : "are each",
                              note.text);
      checkpoint_.notes.push_back(std::move(note));
    }
  }

  Checkpoint& checkpoint_;
  const GuideOptions& options_;
  std::optional<GuideText> given_;
  hf::Config config_;
  Deriver deriver_;
  std::vector<std::string> parameters_;  // As the checkpoint names them.
  Sizes own_sizes_;
  Guide own_;
  Guide guide_;
  GuideWarnings warnings_;
};

}  // namespace

GuideText read_guide(Store& store, const std::string& name) {
  const auto status = store.status(name);
  auto builtin = builtin_guide(name);
  if (builtin && status && !status->is_folder) {
    fail(Fault::kInvalid, "{0} is both a built-in guide and a file; for the file, write './{1}'",
         quote(name), name);
  }
  if (builtin) return std::move(*builtin);
  if (!status || status->is_folder) {
    const std::vector<std::string> names = builtin_guide_names();
    fail(Fault::kNotFound, "{} is no file, and none of the built-in guides: {}", quote(name),
         quote_some(names, names.size()));
  }
  return {read_small_file(store, name), quote(name)};
}

void apply_guide(Store& store, Checkpoint& checkpoint, const GuideOptions& guide_options) {
  choose_copies(checkpoint, guide_options.copies);
  checkpoint.allowed = guide_options.allowed;
  if (may_be_quantized(checkpoint.catalog)) {
    // The path may be that of an adapter's config. If it is wrong, the config's users say so.
    passes([&] {
      checkpoint.quantization =
          hf::quantization_in(hf::Config(store, checkpoint, guide_options.config_path).text());
    });
  }
  if (guide_options.guide || !guide_options.settings.empty() ||
      (guide_options.target_naming != GuideOptions::kOtherNames &&
       guide_options.target_naming != GuideOptions::kOwnNames))
    take_megatron_sizes(checkpoint);
  if (checkpoint.shards || checkpoint.own_guide || guide_options.guide || guide_options.reverse ||
      !guide_options.settings.empty() || guide_options.target_naming == GuideOptions::kMegatron ||
      guide_options.target_naming == GuideOptions::kPaddle ||
      (guide_options.target_naming == GuideOptions::kHuggingFace &&
       was_saved_by_paddle(checkpoint))) {
    const auto apply = [&](Checkpoint& one) { GuideApplier(store, one, guide_options).run(); };
    // With nothing but its own guide, a checkpoint has its scales as its job has placed them.
    const bool stays = !guide_options.guide && !guide_options.reverse &&
                       (guide_options.target_naming == GuideOptions::kOtherNames ||
                        guide_options.target_naming == GuideOptions::kOwnNames ||
                        guide_options.target_naming == GuideOptions::kTrainer);
    stays ? apply(checkpoint) : change_with_scales(checkpoint, apply);
  }
  for (Note& note : checkpoint.notes) {
    if (!note.risk || !checkpoint.allowed.contains(*note.risk)) continue;
    note.risk.reset();
    note.is_gap = false;
  }
}

}  // namespace shardkeep
