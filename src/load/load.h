// Loads a checkpoint of any format and layout into the live state of a rank. A load is exact or
// loud, and whatever goes wrong on one rank is an error on all.
#pragma once

#include <unordered_set>

#include "base/log.h"
#include "comm/collectives.h"
#include "engine/io_options.h"
#include "guide/numbering.h"
#include "load/live_model.h"
#include "load/translated_view.h"
#include "open/apply_guide.h"

namespace shardkeep {

struct Request {
  const State* state = nullptr;
  // The top-level keys. A stored name under one of them that no rank asks for is an error.
  std::vector<std::string> keys;
  std::vector<Translation> translations;     // The state's names are those that these give.
  std::unordered_set<std::string> optional;  // Names that the checkpoint need not have.
  std::optional<LiveModel> model;  // If the checkpoint changes for it, the state is asked again.
};

struct Loaded {
  std::optional<int64_t> step;
  std::vector<std::pair<std::string, std::string>> values;  // Names and JSON texts.
  std::vector<std::string> missing;                         // On this rank.
  std::vector<std::string> unused;                          // By all ranks.
};

// The program's side of a load. Both calls report a problem by throwing an Error.
struct Receiver {
  // Says what to fill, which may depend on what is stored: a fresh optimizer has no state yet.
  std::function<Request(const Checkpoint&)> request;
  // Called once every rank's tensors are filled.
  std::function<void(const Loaded&)> accept;
};

struct LoadOptions {
  bool strict = true;  // Otherwise missing and unused names are only reported.
  IoOptions io;
  Log log;
  Selection selection;  // What is outside it is left alone, and is neither missing nor unused.
  GuideOptions guide_options;
  std::optional<Coordinates> coordinates;  // Set if the state is one model-parallel rank's.
  // Globs for weights that may be longer in the state, along one dimension, as may their optimizer
  // state.
  std::vector<std::string> grow;
  bool node_local = false;       // Each machine may have only some of the files.
  std::shared_ptr<Store> store;  // For the files beside the checkpoint, which a LiveModel may need.
  // Told of all that is stored, if `selection` is about to narrow it.
  std::function<void(const Catalog&)> selecting;
  // Told of a load that has succeeded, and of the top-level keys that this rank has asked for.
  std::function<void(const Checkpoint&, const std::vector<std::string>& keys, const Loaded&)> done;
};

// The item of `entry` that a rank of a job of `world_size` gets. Nothing if the entry is per rank,
// and the job has another size or that rank saved none.
std::optional<Item> item_for(const Checkpoint& checkpoint, const Entry& entry, int rank,
                             int world_size);

// Collective. Nothing is changed unless names, shapes and dtypes suit on every rank.
Loaded load(const Checkpoint& opened, Group& group, const Receiver& receiver,
            const LoadOptions& options, const Phase& phase);

// The same for a path, which all ranks open. `options.io.threads` of 0 shares the cores among them.
Loaded load(const std::shared_ptr<Store>& store, const std::string& path, Group& group,
            const Receiver& receiver, LoadOptions options);

}  // namespace shardkeep
