#include "load/load.h"

#include <set>

#include "base/text.h"
#include "catalog/refusals.h"
#include "commit/survey.h"
#include "job/setup.h"
#include "job/storage_domain.h"
#include "load/baseline.h"
#include "load/cooperative_load.h"
#include "load/copy_view.h"
#include "load/crc_check.h"
#include "load/fill.h"
#include "load/float_view.h"
#include "load/local_view.h"
#include "load/match.h"
#include "load/spread_store.h"
#include "native/reader.h"
#include "native/run.h"
#include "open/formats.h"
#include "open/save_mark.h"
#include "save/first_save.h"
#include "staging/locator.h"

namespace shardkeep {
namespace {

void check_growing(const LoadOptions& options) {
  if (!options.coordinates || options.grow.empty()) return;
  fail(Fault::kInvalid,
       "grow= cannot be combined with coordinates=; grow the model in one process, and save that");
}

void refuse_choice(const Checkpoint& checkpoint, const LoadOptions& options) {
  if (options.selection.only.empty()) return;
  fail(Fault::kInvalid, "the state has none of the names that only= chooses, which are under {}",
       quote_some(top_level_keys(checkpoint.catalog)));
}

void refuse_unused(const Checkpoint& checkpoint, const Loaded& loaded) {
  if (loaded.unused.empty()) return;
  fail(Fault::kInvalid,
       "the checkpoint {} has {}, which no rank asks for. To get all that a dict has gained, put "
       "None in the dict's place. To load only the rest, pass strict=False",
       quote(checkpoint.path), quote_some(loaded.unused));
}

void report(const Loaded& loaded, const Match& match, const Log& log) {
  if (!match.narrowed.empty()) {
    const size_t more = match.narrowed.size() - 1;
    log(Level::kWarning, fmt::format("a narrowing cast loses precision in {}{}", match.narrowed[0],
                                     more > 0 ? fmt::format(" and {} more", more) : ""));
  }
  if (!match.grown.empty()) {
    log(Level::kWarning, "longer than in the checkpoint, and past its end left as they were: " +
                             quote_some(match.grown));
  }
  if (!loaded.missing.empty()) {
    log(Level::kWarning, "not in the checkpoint, and so not loaded: " + quote_some(loaded.missing));
  }
  if (!loaded.unused.empty()) {
    log(Level::kWarning, "in the checkpoint, but not loaded: " + quote_some(loaded.unused));
  }
}

// The top-level keys of the request, and those of which an adapter takes only some names.
std::vector<std::string> keys_asked_for(const Request& request) {
  std::set<std::string_view> keys(request.keys.begin(), request.keys.end());
  for (const LiveEntry& entry : request.state->entries()) keys.insert(top_level_key(entry.name));
  return {keys.begin(), keys.end()};
}

Checkpoint narrow(Checkpoint checkpoint, const LoadOptions& options) {
  if (options.selecting && !options.selection.is_empty()) options.selecting(checkpoint.catalog);
  return select(std::move(checkpoint), options.selection);
}

// Collective. From storage that `is_far`, ranks that want the same bytes each read a share.
void read_tensors(const Sources& sources, const State& state, const Match& matched, bool is_far,
                  Group& group, const IoOptions& io, const Phase& phase) {
  const bool has_crcs =
      std::ranges::any_of(sources.files, [](const Source& file) { return !!file.crc_ranges; });
  const Sources verified = has_crcs ? CrcVerifier::of(sources) : Sources();
  std::optional<CooperativeLoad> cooperative;
  if (is_far) cooperative.emplace(sources, state, matched, group, phase);
  run_collectively(group, phase, [&] {
    fill(has_crcs ? verified : sources, state, matched, io,
         cooperative ? cooperative->portions() : Portions());
  });
  if (cooperative) cooperative->pass_on();
  if (has_crcs) check_crcs_together(verified, group, io, phase);
}

// Collective. All ranks open the same checkpoint.
Checkpoint open_together(const std::function<Checkpoint(const std::string&)>& open,
                         const std::string& path, const LoadOptions& options, Group& group,
                         const Phase& phase) {
  Checkpoint checkpoint;
  const auto identity = [&] {
    return fmt::format("{} {}", checkpoint.identity, checkpoint.catalog.entries().size());
  };
  const auto open_alike = [&](const std::string& where) {
    const auto problem = capture_error([&] { checkpoint = narrow(open(where), options); });
    return same_on_all_ranks(group, phase, identity(), problem);
  };
  if (open_alike(path)) return checkpoint;
  // A step may have been committed while the ranks were looking for the newest.
  const std::string step = run_on_root(group, phase, [&] { return file_name_of(checkpoint.path); });
  if (native::parse_step_folder_name(step) &&
      open_alike(options.store->status(join_path(path, step)) ? join_path(path, step) : path)) {
    return checkpoint;
  }
  const auto opened = gather_distinct(group, identity(), phase);
  fail(Fault::kInvalid,
       "{} and {} have opened different checkpoints. Every rank must give the same path; a rank "
       "that loads alone passes local=True",
       format_ranks(opened.front().ranks), format_ranks(opened.back().ranks));
}

// Nothing if no folder has a native checkpoint.
std::optional<Loaded> load_node_local(const std::shared_ptr<Store>& store, const std::string& path,
                                      Group& group, const Receiver& receiver,
                                      const LoadOptions& options, const Phase& phase) {
  constexpr int64_t kItself = -1;
  require_links(group, phase.text);
  const auto list = [&] {
    StepFolders folders = step_folders(*store, path);
    folders[kItself] = path;
    return folders;
  };
  bool is_folder = false;
  run_collectively(group, phase,
                   [&] { is_folder = store->status(path).value_or(FileStatus()).is_folder; });
  const std::string run =
      native::parse_step_folder_name(file_name_of(path)) ? parent_of(path) : path;
  const Generation generation = find_latest_generation(*store, run, is_folder, group, phase).newest;
  std::vector<StepState> step_states =
      survey_steps(*store, is_folder, list, generation, group, phase).step_states;
  std::erase_if(step_states,
                [](const StepState& one) { return one.superseded && one.step != kItself; });
  if (step_states.empty()) return std::nullopt;
  const StepState& newest = step_states.back();
  const std::string folder =
      newest.step == kItself ? path : join_path(path, native::step_folder_name(newest.step));
  const native::Manifest manifest = manifest_of(newest, *store, folder, group, phase);
  const SnapshotLocator locator({manifest.attempt, {}, {}, store, folder, true}, group, phase);
  Checkpoint checkpoint;
  run_collectively(locator.group(), phase, [&] {
    auto pin = native::has_manifest(*store, folder) ? native::pin(*store, folder) : nullptr;
    checkpoint = native::open_with(locator.files(), folder, manifest);
    checkpoint.pin = std::move(pin);
    apply_guide(*store, checkpoint, options.guide_options);
    checkpoint = narrow(std::move(checkpoint), options);
  });
  return load(checkpoint, locator.group(), receiver, options, phase);
}

// A reader may open a file only when a tensor is wanted, so this compares the copies of all now.
Checkpoint open_spread(Census& census, const std::string& path, const LoadOptions& options) {
  Checkpoint checkpoint;
  const auto problem = capture_error([&] {
    census.canonical(path);
    checkpoint = open_checkpoint(options.store, path, options.guide_options);
    for (const Source& source : checkpoint.sources.files) {
      if (source.is_file()) passes([&] { census.holders(source.path); });
    }
  });
  // A reader may go on without a damaged file, but this puts a machine's other files in doubt.
  if (const auto conflict = census.conflict()) throw Error(*conflict);
  const std::string looked = "The folders that were looked at are " + census.machines();
  if (problem && problem->is_inconclusive()) throw Error(*problem);
  if (problem) {
    const std::string_view text = problem->what();
    fail(problem->fault(), "{}{}{}", text, text.find('\n') == text.npos ? ". " : "\n", looked);
  }
  for (Note& note : checkpoint.notes) {
    if (note.is_damage) note.text += ". " + looked;
  }
  return checkpoint;
}

// For the files of any other system, which each machine may have some of.
Loaded load_spread(const std::string& path, Group& group, const Receiver& receiver,
                   LoadOptions options, const Phase& phase) {
  const std::shared_ptr<Store> own = options.store;
  const auto census = std::make_shared<Census>(
      own, path, [own](const std::string& file) { return save_mark(own, file); }, group, phase);
  options.store = spread_store(own, census, options.io.max_memory / 16);
  const auto open = [&](const std::string& where) { return open_spread(*census, where, options); };
  const Checkpoint checkpoint =
      open_together(open, census->path(), options, census->peers(), phase);
  return load(checkpoint, census->peers(), receiver, options, phase);
}

// With node-local folders, the first file says nothing of the others.
bool has_far_files(const Sources& sources, const LoadOptions& options) {
  if (!options.node_local) return sources.is_remote();
  return std::ranges::any_of(sources.files, [&](const Source& source) {
    return source.is_file() && sources.store->is_remote(source.path);
  });
}

struct LoadVotes {
  Vote has_keys, is_strict, uses_differ, takes_any, is_far, adapts;
};

}  // namespace

std::optional<Item> item_for(const Checkpoint& checkpoint, const Entry& entry, int rank,
                             int world_size) {
  if (!entry.of_rank) return entry.item;
  std::optional<Item> own;
  if (world_size == checkpoint.world_size) own = entry.of_rank(rank);
  return own || entry.spec().scope == Scope::kPerRank ? own : entry.item;
}

Loaded load(const Checkpoint& opened, Group& group, const Receiver& receiver,
            const LoadOptions& options, const Phase& phase) {
  Loaded loaded;
  loaded.step = opened.step;
  Match matched;
  Request request;
  std::optional<Checkpoint> respelled;
  std::optional<FloatView> floats;
  std::optional<LocalView> local;
  const auto ask = [&](const Checkpoint& whole) {
    return receiver.request(options.coordinates ? local.emplace(whole, options).checkpoint()
                                                : whole);
  };
  CopyView copies(opened, group, options.coordinates && options.coordinates->pp.size > 1);
  const auto stored = [&]() -> const Checkpoint& {
    return respelled ? *respelled : copies.checkpoint();
  };
  const auto whole = [&]() -> const Checkpoint& {
    return floats ? floats->checkpoint() : stored();
  };
  std::optional<TranslatedView> translated;
  const auto named = [&]() -> const Checkpoint& {
    if (translated) return translated->checkpoint();
    return local ? local->checkpoint() : whole();
  };
  ModelAdapter adapter(opened, options.store);
  const auto match_state = [&] {
    check_growing(options);
    request = ask(copies.checkpoint());
    if (adapter.consider(request.model)) return;
    respelled = spelled_as(copies.checkpoint(), request.keys);
    if (respelled) request = ask(*respelled);
    floats = FloatView::for_state(stored(), *request.state);
    if (floats) request = ask(floats->checkpoint());
    translated.reset();
    if (!request.translations.empty()) translated = TranslatedView(named(), request.translations);
    check_loadable(named(), *request.state, request.keys, options.strict);
    matched = match(named(), request, group.size(), options);
    if (translated) matched.uses = translated->stored_uses(matched.uses);
    if (local) matched.uses = local->whole_uses(whole().catalog, request.keys, matched.uses);
    if (floats) matched.uses = floats->stored_uses(matched.uses);
  };
  std::optional<Error> problem = capture_error(match_state);
  if (copies.has_copies()) {
    agree(group, phase, problem);
    if (copies.choose(named(), *request.state, matched, options.io, phase))
      problem = capture_error(match_state);
  }
  if (!problem && !adapter.has_change()) {
    problem = capture_error([&] {
      check_twins(named(), *request.state, matched, options.io);
      for (const auto& [name, item] : matched.values) loaded.values.emplace_back(name, item.json());
    });
  }
  const Checkpoint& checkpoint = stored();
  if (group.rank() == 0 && !adapter.has_change()) checkpoint.log_notes(request.keys, options.log);
  const auto any =
      agree(group, phase, problem,
            LoadVotes{.has_keys = !request.keys.empty(),
                      .is_strict = options.strict,
                      .uses_differ = difference_vote(group, matched.uses),
                      .takes_any = matched.uses.find(Match::kAsked) != std::string::npos,
                      .is_far = group.has_links() && has_far_files(named().sources, options),
                      .adapts = adapter.has_change()});
  if (any.adapts)
    return load(adapter.adapted(group, options.selection, phase), group, receiver, options, phase);
  if (!any.has_keys) fail(Fault::kInvalid, "the state is empty, so there is nothing to load into");
  if (!any.takes_any) refuse_choice(checkpoint, options);
  loaded.missing = std::move(matched.missing);
  loaded.unused = unused_names(checkpoint.catalog,
                               !any.uses_differ ? std::vector<Collapsed>{{matched.uses, {}}}
                                                : gather_distinct(group, matched.uses, phase));
  if (any.is_strict) refuse_unused(checkpoint, loaded);
  read_tensors(named().sources, *request.state, matched, static_cast<bool>(any.is_far), group,
               options.io, phase);
  const std::vector<std::string> asked = keys_asked_for(request);
  run_collectively(group, phase, [&] { receiver.accept(loaded); });
  if (group.size() > 1) note_known_differences(copies.loaded_names());
  report(loaded, matched, options.log);
  if (options.done) options.done(checkpoint, asked, loaded);
  return loaded;
}

Loaded load(const std::shared_ptr<Store>& store, const std::string& path, Group& group,
            const Receiver& receiver, LoadOptions options) {
  const Phase phase = "sk.load";
  std::optional<Catalog> stored;
  options.store = store;
  options.selecting = [&](const Catalog& catalog) { stored = catalog; };
  options.done = [&](const Checkpoint& checkpoint, const auto& keys, const Loaded& loaded) {
    if (checkpoint.format != "shardkeep") return;
    remember_load(baseline_of(checkpoint, keys, loaded, stored ? &*stored : nullptr));
  };
  share_cores(group, phase, options.io);
  if (options.node_local && group.size() > 1) {
    if (auto loaded = load_node_local(store, path, group, receiver, options, phase))
      return std::move(*loaded);
    return load_spread(path, group, receiver, options, phase);
  }
  const auto open = [&](const std::string& where) {
    return open_checkpoint(store, where, options.guide_options);
  };
  const Checkpoint checkpoint = open_together(open, path, options, group, phase);
  try {
    return load(checkpoint, group, receiver, options, phase);
  } catch (const Error& error) {
    if (error.fault() != Fault::kDamaged || checkpoint.format != "shardkeep") throw;
    std::string now = checkpoint.identity;
    ignore_errors([&] { now = native::read_manifest(*store, checkpoint.path).attempt.text(); });
    if (now == checkpoint.identity) throw;
    fail(Fault::kIo, "{} was overwritten while it was being loaded; load it again",
         quote(checkpoint.path));
  }
}

}  // namespace shardkeep
