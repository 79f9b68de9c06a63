#include "formats/torch/gather.h"

#include "base/mutex.h"
#include "engine/copies.h"
#include "formats/torch/unpickler.h"
#include "tensor/items.h"
#include "tensor/subclasses.h"
#include "tensor/tiling.h"

namespace shardkeep::torch {
namespace {

using tree::Node;

Node place_holder(std::vector<LocalTensor>& tensors, LocalTensor tensor) {
  tensors.push_back(std::move(tensor));
  return Node::tensor({.key = std::ssize(tensors) - 1});
}

// The Unpickler itself makes the items of numpy's arrays and of conjugate views.
void take_items(Node& node, std::vector<LocalTensor>& tensors) {
  for (tree::Member& member : node.members) take_items(member.node, tensors);
  if (node.form != Node::kTensor || !node.item.spec) return;
  LocalTensor tensor{*node.item.spec};
  node.item.pieces(Box::whole(tensor.spec.shape),
                   [&](const Piece& piece) { tensor.pieces.push_back(piece); });
  node = place_holder(tensors, std::move(tensor));
}

RankState read_rank_state(const SourceFile& part, CheckpointBuilder& builder) {
  const Archive archive = Archive::open(part);
  return reading(part.path(), [&] { return RankState(archive, builder); });
}

std::string name_of_member(const std::string& name, const Node& node, size_t index) {
  return name_below(
      name, node.form == Node::kDict ? node.members[index].key.text : std::to_string(index));
}

std::string describe_local(const LocalTensor& tensor) {
  return to_string(tensor.spec) + (tensor.sharding.empty() ? "" : " " + tensor.sharding);
}

// A rank's number or its loss differs within one save. A count, such as the step, does not.
bool may_differ(std::string_view name, const Node& value) {
  return name.ends_with("rank") ||
         (!value.integer() && value.text.find_first_not_of("0123456789.e+-") == std::string::npos);
}

// The records of a subclass's shards differ if the shards' shapes do.
bool are_of_uneven_shards(std::string_view name, const Node& first, const Node& second) {
  const auto shape_in = [](const Node& record) {
    return to_json(tree::from_json(record.text).take("local_shape").value_or(Node()));
  };
  return name.ends_with(kSubclassKey) && shape_in(first) != shape_in(second);
}

// Without SyncBatchNorm, each rank keeps statistics of its own.
bool is_running_statistic(std::string_view name) {
  return name.ends_with("running_mean") || name.ends_with("running_var");
}

}  // namespace

RankState::RankState(const Archive& archive, CheckpointBuilder& builder) : path(archive.path()) {
  DistributedReader reader(archive, builder);
  const auto make = [&](LocalTensor tensor) { return place_holder(tensors, std::move(tensor)); };
  const auto read_tensor = [&](const pickle::Object& object) -> std::optional<Node> {
    if (auto node = reader.read(object, make)) return node;
    if (const auto view = archive.view(object)) return make(LocalTensor::of(*view));
    return std::nullopt;
  };
  root = Unpickler(archive, builder, read_tensor).node(archive.root());
  take_items(root, tensors);
  rank = reader.rank();
  least_ranks = reader.least_ranks();
}

void DifferingCopies::add(const Item& item, std::vector<HeldPiece> held) {
  tensors_[item.content.get()] = {item, std::move(held)};
}

void DifferingCopies::apply_to(Checkpoint& checkpoint) const {
  if (tensors_.empty()) return;
  const auto sources = std::make_shared<const Sources>(checkpoint.sources);
  std::vector<Entry> entries = checkpoint.catalog.entries();
  for (Entry& entry : entries) {
    const auto found = tensors_.find(entry.item.content.get());
    if (found == tensors_.end()) continue;
    if (!entry.tied_to.empty()) {
      const Entry& owner =
          entries[checkpoint.catalog.position(*checkpoint.catalog.find(entry.tied_to))];
      std::tie(entry.item, entry.copies, entry.of_rank) =
          std::tie(owner.item, owner.copies, owner.of_rank);
      continue;
    }
    const auto regions = std::make_shared<std::vector<HeldRegion>>();
    std::map<int, std::vector<Piece>> pieces;
    for (const HeldPiece& held : found->second.second) {
      if (regions->empty() || regions->back().region.box != held.piece.box)
        regions->push_back({Region::of(held.piece.box)});
      regions->back().holders.push_back(held.rank);
      pieces[held.rank].push_back(held.piece);
    }
    std::map<int, Item> items;
    for (auto& [rank, own] : pieces) items[rank] = item_of(entry.spec(), std::move(own));
    const auto copies = std::make_shared<Copies>(
        entry.name, regions, [items = std::move(items)](int rank) { return items.at(rank); },
        sources);
    const bool is_own = is_running_statistic(entry.name) || entry.spec().type == kUncutType;
    if (!is_own || regions->size() > 1) {
      entry.copies = copies;
      entry.item = agreed_copy(copies);
      continue;
    }
    entry.item = in_scope(entry.item, Scope::kBuffer);
    entry.of_rank = [copies](int rank) {
      const auto own = copies->of_rank(rank);
      return own ? std::optional(in_scope(*own, Scope::kBuffer)) : own;
    };
  }
  checkpoint.catalog = Catalog(std::move(entries));
}

Gatherer::Gatherer(CheckpointBuilder& builder, std::vector<SourceFile> parts)
    : builder_(builder),
      parts_(std::move(parts)),
      first_(read_rank_state(parts_.at(0), builder)),
      held_(first_.tensors.size()) {
  add(0, first_);
}

void Gatherer::read_others() {
  Mutex mutex;  // Guards the builder, and all that is gathered.
  for_each_archive({parts_.begin() + 1, parts_.end()}, [&](size_t index, const Archive& archive) {
    const MutexLock lock(mutex);
    add(static_cast<int>(index) + 1, RankState(archive, builder_));
  });
}

void Gatherer::add(int rank, const RankState& state) {
  std::string misfit;
  if (state.least_ranks > std::ssize(parts_)) {
    misfit = fmt::format("is from a job of at least {}, and not of {}",
                         count_of(state.least_ranks, "rank"), parts_.size());
  } else if (state.rank.value_or(rank) != rank) {
    misfit = fmt::format("was saved by rank {}, and not by rank {}", state.rank.value_or(0), rank);
  } else if (const std::string difference = merge(rank, state, state.root, first_.root, "");
             !difference.empty()) {
    misfit = fmt::format("is not from the same save as {}: {}", quote(file_name_of(first_.path)),
                         difference);
  }
  if (!misfit.empty()) misfits_[rank] = fmt::format("{} {}", quote(state.path), misfit);
}

// Takes the pieces in `node`, whose place in the first file has `own`. Returns a difference between
// the two, if there is one.
std::string Gatherer::merge(int rank, const RankState& state, const Node& node, Node& own,
                            const std::string& name) {
  const auto differs = [&](const std::string& is, const std::string& expected) {
    return fmt::format("its {} is {}, and not {}", quote(name), is, expected);
  };
  if (node.is_subclass() != own.is_subclass()) {
    fail(Fault::kInvalid,
         "its {} is quantized on some ranks and plain on others. Load it with PyTorch, and save it "
         "with Shardkeep",
         quote(name));
  }
  if (node.form != own.form) return fmt::format("its {} is of another type", quote(name));
  if (node.form == Node::kTensor) {
    const auto number = static_cast<size_t>(own.item.key);
    const LocalTensor& tensor = state.tensors[static_cast<size_t>(node.item.key)];
    const LocalTensor& expected = first_.tensors[number];
    if (tensor.spec != expected.spec || tensor.sharding != expected.sharding)
      return differs(describe_local(tensor), describe_local(expected));
    if ((name == "step" || name.ends_with("/step")) && tensor.spec.shape.empty() &&
        tensor.digest != 0 && expected.digest != 0 && tensor.digest != expected.digest)
      return fmt::format("its {} is another number", quote(name));
    for (const Piece& piece : tensor.pieces) held_[number].push_back({rank, piece, tensor.digest});
  } else if (node.form == Node::kValue && node.text != own.text &&
             !are_of_uneven_shards(name, node, own)) {
    if (!may_differ(name, node))
      return differs(printable(shorten(node.text, 40)), printable(shorten(own.text, 40)));
    own.describes = "a number that differs among the ranks";
  }
  for (size_t i = 0; i < std::max(node.members.size(), own.members.size()); ++i) {
    if (i == own.members.size())
      return fmt::format("it also has {}", quote(name_of_member(name, node, i)));
    const std::string inner = name_of_member(name, own, i);
    if (i == node.members.size() || node.members[i].key.text != own.members[i].key.text)
      return fmt::format("it lacks {}", quote(inner));
    std::string difference = merge(rank, state, node.members[i].node, own.members[i].node, inner);
    if (!difference.empty()) return difference;
  }
  return "";
}

Node Gatherer::finish(DifferingCopies& copies) && {
  if (!misfits_.empty()) throw Error(Fault::kDamaged, misfits_.begin()->second);
  fill(first_.root, "", copies);
  return std::move(first_.root);
}

void Gatherer::fill(Node& node, const std::string& name, DifferingCopies& copies) {
  if (node.form == Node::kTensor)
    node.item = join(static_cast<size_t>(node.item.key), name, copies);
  for (size_t i = 0; i < node.members.size(); ++i)
    fill(node.members[i].node, name_of_member(name, node, i), copies);
}

// Tensors that lie in the same places in all files, as tied weights do, get the same item.
Item Gatherer::join(size_t number, const std::string& name, DifferingCopies& copies) {
  const Spec& spec = first_.tensors[number].spec;
  std::vector<HeldPiece> held = std::move(held_[number]);
  if (volume(spec.shape) == 0) return item_of(spec, {});
  std::ranges::sort(held, {},
                    [](const HeldPiece& one) { return std::tie(one.piece.box, one.rank); });
  std::vector<Piece> pieces;
  std::vector<Box> boxes;
  uint64_t places = 0;
  bool are_equal = true;
  for (size_t i = 0; i < held.size(); ++i) {
    const Piece& piece = held[i].piece;
    for (const Dims& numbers :
         {Dims{piece.source, piece.offset}, piece.strides, piece.box.offset}) {
      for (const int64_t one : numbers) places = mix(places, static_cast<uint64_t>(one));
    }
    if (i > 0 && piece.box == boxes.back()) {
      are_equal = are_equal && held[i].digest != 0 && held[i].digest == held[i - 1].digest;
    } else {
      pieces.push_back(piece);
      boxes.push_back(piece.box);
    }
  }
  if (const auto flaw = find_tiling_flaw(spec.shape, boxes)) {
    fail(Fault::kDamaged, "of {} and the files of the other ranks, {} element {} of {}",
         quote(first_.path), flaw->covering.empty() ? "none has" : "several shards have",
         to_string(flaw->index), quote(name));
  }
  Item& item = joined_[{spec.dtype, spec.shape, pieces[0].source, pieces[0].offset, places}];
  if (item.spec) return item;
  item = item_of(spec, std::move(pieces));
  if (!are_equal) copies.add(item, std::move(held));
  return item;
}

}  // namespace shardkeep::torch
