#include "formats/megatron/buffer_layout.h"

#include <bitset>

#include "tensor/views.h"

namespace shardkeep::megatron {
namespace {

// Each parameter starts at a multiple of this in its bucket.
constexpr int64_t kParameterAlignment = 64;

using ShardList = std::vector<const WeightShard*>;

// A stretch of a buffer. It is an anchor if only one shard has its values.
struct Stretch {
  int64_t start = 0;
  const WeightShard* shard = nullptr;
  ShardList rivals;  // The others that have its values.
};

// Shards that lie side by side in one buffer, if at all: a rank's part of a layer or of an expert.
auto neighbourhood_of(const WeightShard& shard) {
  return std::tuple(shard.position.layer, shard.position.expert, shard.tp);
}

// Greater for a shard that comes earlier in a buffer.
auto precedence_of(const WeightShard* shard) {
  return std::tuple(shard->position.layer, shard->position.rank, -shard->number);
}

bool is_known_to_precede(const WeightShard* first, const WeightShard* second) {
  if (first == nullptr || second == nullptr || first->weight == second->weight) return false;
  const RegistrationOrder::Position& a = first->position;
  const RegistrationOrder::Position& b = second->position;
  if (!a.layer || !b.layer) return false;
  return a.layer != b.layer ? a.layer > b.layer : a.rank && b.rank && a.rank > b.rank;
}

[[noreturn]] void fail_equal(const std::vector<NamedWeight>& weights, const WeightShard& one,
                             const WeightShard& other) {
  fail(Fault::kInvalid,
       "{} and {} have equal values, and nothing tells which of them has which state",
       quote(weights[one.weight].name),
       one.weight == other.weight ? "another part of it" : quote(weights[other.weight].name));
}

// Reads one buffer from its start to its end.
class BufferWalk {
 public:
  BufferWalk(CheckpointBuilder& builder, ShardFinder& finder, const Buffer& buffer,
             const std::vector<NamedWeight>& weights)
      : builder_(builder), finder_(finder), buffer_(buffer), weights_(weights) {}

  // A stretch's rivals are then only those that might have been in its place.
  std::vector<Stretch> run() && {
    for (Cursor cursor = run_start_;;) {
      const ShardList found = advance(cursor);
      const WeightShard* shard = choose(found);
      // What is in no layer may be anywhere, as a tied embedding is on the last stage.
      const bool is_anchor = shard != nullptr && found.size() == 1 && shard->position.is_numbered;
      const bool is_stuck = cursor.at < buffer_.size() && shard == nullptr;
      if ((shard == nullptr || is_anchor) && exclude_a_stranger(shard, is_stuck)) {
        stretches_.resize(run_first_);
        cursor = run_start_;
        continue;
      }
      if (is_stuck) refuse(found, cursor.at);
      if (shard == nullptr || is_anchor) accept_run(shard);
      if (shard == nullptr) return std::move(stretches_);
      ShardList rivals = found;
      std::erase(rivals, shard);
      stretches_.push_back({cursor.at, shard, std::move(rivals)});
      cursor.at += shard->size();
      if (is_anchor) begin_run(*shard, cursor);
    }
  }

 private:
  struct Cursor {
    int64_t at = 0;
    // Where the present bucket may have begun, modulo the alignment.
    std::bitset<kParameterAlignment> bases = 1;
  };

  // The stretches since the last anchor.
  std::span<Stretch> current_run() { return std::span(stretches_).subspan(run_first_); }

  void begin_run(const WeightShard& anchor, const Cursor& cursor) {
    anchor_ = &anchor;
    if (anchor.tp) ranks_[anchor.position.expert.has_value()] = anchor.tp;
    for (const Stretch& stretch : current_run()) placed_.insert(stretch.shard);
    run_first_ = stretches_.size();
    run_start_ = cursor;
    excluded_.clear();
  }

  const ShardList& matches_at(int64_t at) {
    const auto [known, added] = matches_.try_emplace(at);
    if (added) known->second = finder_.matches(buffer_, at);
    return known->second;
  }

  // dp_reshardable has whatever was in memory between parameters, and the other formats zeros.
  bool may_be_gap(int64_t begin, int64_t end) const {
    if (!buffer_.cuts.empty()) return buffer_.cuts.contains(begin) && buffer_.cuts.contains(end);
    return std::ranges::all_of(buffer_.states, [&](const auto& state) {
      const DType dtype = state.second.spec->dtype;
      return builder_.sample(state.second, begin, end - begin, dtype).find_first_not_of('\0') ==
             std::string::npos;
    });
  }

  // Moves past a gap, and returns the shards that may come next. There are none at the end.
  ShardList advance(Cursor& cursor) {
    const auto residue = [](int64_t at) { return static_cast<size_t>(at % kParameterAlignment); };
    if (buffer_.bucket_starts.contains(cursor.at)) cursor.bases.reset().set(residue(cursor.at));
    const int64_t last = std::min(cursor.at + kParameterAlignment - 1, buffer_.size());
    for (int64_t next = cursor.at + 1; next <= last; ++next) {
      if (!cursor.bases[residue(next)] || !may_be_gap(cursor.at, next)) continue;
      if (next < buffer_.size() && matches_at(next).empty()) continue;
      cursor.at = next;
      cursor.bases.reset().set(residue(next));
      break;
    }
    if (cursor.at == buffer_.size()) return {};
    if (buffer_.bucket_starts.empty()) cursor.bases.set(residue(cursor.at));
    return matches_at(cursor.at);
  }

  bool is_placed(const WeightShard* shard) {
    return placed_.contains(shard) || std::ranges::count(current_run(), shard, &Stretch::shard) > 0;
  }

  const WeightShard* choose(ShardList found) {
    const bool has_choice = found.size() > 1;
    std::erase_if(found, [&](const WeightShard* shard) {
      return is_placed(shard) || (has_choice && (excluded_.contains(neighbourhood_of(*shard)) ||
                                                 is_known_to_precede(shard, anchor_)));
    });
    return found.empty() ? nullptr : std::ranges::max(found, {}, precedence_of);
  }

  std::optional<int64_t> own_rank(const WeightShard& shard, const WeightShard* next) const {
    const bool is_expert = shard.position.expert.has_value();
    if (next != nullptr && next->tp && next->position.expert.has_value() == is_expert)
      return next->tp;
    return ranks_.contains(is_expert) ? ranks_.at(is_expert) : std::nullopt;
  }

  // Whether it could lie between the last anchor and `next`, either of which may be null.
  bool is_neighbour(const WeightShard& shard, const WeightShard* next) const {
    const auto is_beside = [&](const WeightShard* anchor) {
      return anchor != nullptr && anchor->position.layer == shard.position.layer &&
             (!shard.position.expert || anchor->position.expert == shard.position.expert);
    };
    const auto rank = own_rank(shard, next);
    if (shard.tp && rank && shard.tp != rank) return false;
    return !shard.position.layer || is_beside(anchor_) || is_beside(next);
  }

  // Rules out the first choice of the run that belongs elsewhere, and says whether there is one.
  // Experts go first, since they may have a buffer of their own.
  bool exclude_a_stranger(const WeightShard* next, bool is_stuck) {
    if (anchor_ == nullptr && next == nullptr && !is_stuck) return false;  // It has no anchors.
    ShardList strangers;
    for (const Stretch& stretch : current_run()) {
      if (!stretch.rivals.empty() && !is_neighbour(*stretch.shard, next))
        strangers.push_back(stretch.shard);
    }
    if (strangers.empty()) return false;
    const auto is_expert = [](const WeightShard* shard) {
      return shard->position.expert.has_value();
    };
    excluded_.insert(neighbourhood_of(*std::ranges::max(strangers, {}, is_expert)));
    return true;
  }

  void accept_run(const WeightShard* next) {
    const bool has_anchors = anchor_ != nullptr || next != nullptr;
    for (Stretch& stretch : current_run()) {
      const WeightShard* own = stretch.shard;
      if (!stretch.rivals.empty() && is_known_to_precede(next, own))
        fail_equal(weights_, *own, *stretch.rivals[0]);
      std::erase_if(stretch.rivals, [&](const WeightShard* rival) {
        return (has_anchors && !is_neighbour(*rival, next)) ||
               is_known_to_precede(rival, anchor_) || is_known_to_precede(next, rival);
      });
      for (const WeightShard* rival : stretch.rivals) {
        const bool is_ordered = rival->weight == own->weight ? rival->tp == own->tp
                                                             : is_known_to_precede(own, rival) ||
                                                                   is_known_to_precede(rival, own);
        if (!is_ordered) fail_equal(weights_, *own, *rival);
      }
    }
  }

  [[noreturn]] void refuse(const ShardList& found, int64_t at) const {
    if (found.size() > 1) fail_equal(weights_, *found[0], *found[1]);
    fail(Fault::kInvalid,
         "the master weights {} round to none of the weights, as where those are in FP8",
         at == 0 ? "at the start of a buffer"
                 : "after those of " + quote(weights_[stretches_.back().shard->weight].name));
  }

  CheckpointBuilder& builder_;
  ShardFinder& finder_;
  const Buffer& buffer_;
  const std::vector<NamedWeight>& weights_;
  std::map<int64_t, ShardList> matches_;
  std::vector<Stretch> stretches_;
  std::set<const WeightShard*> placed_;  // Before the current run.
  const WeightShard* anchor_ = nullptr;
  std::map<bool, std::optional<int64_t>> ranks_;  // The buffer's, for experts and for the rest.
  size_t run_first_ = 0;
  Cursor run_start_;
  std::set<decltype(neighbourhood_of({}))> excluded_;  // From the current run.
};

// A shard that several ranks have is taken from the first.
using ShardPlaces = std::map<const WeightShard*, std::pair<const Buffer*, int64_t>>;

ShardPlaces places_of(CheckpointBuilder& builder, ShardFinder& finder,
                      const std::vector<Buffer>& buffers, const std::vector<NamedWeight>& weights) {
  ShardPlaces places;
  std::vector<Stretch> contested;
  for (const Buffer& buffer : buffers) {
    for (Stretch& stretch : BufferWalk(builder, finder, buffer, weights).run()) {
      places.try_emplace(stretch.shard, &buffer, stretch.start);
      if (!stretch.rivals.empty()) contested.push_back(std::move(stretch));
    }
  }
  // A rival with no place of its own may be the one that is trained, and the other frozen.
  for (const Stretch& stretch : contested) {
    for (const WeightShard* rival : stretch.rivals) {
      if (!places.contains(rival)) fail_equal(weights, *stretch.shard, *rival);
    }
  }
  return places;
}

NamedStates states_at(const ShardPlaces& places, const std::vector<NamedWeight>& weights) {
  std::vector<std::map<std::string, std::vector<Patch>>> patches(weights.size());
  for (const auto& [shard, place] : places) {
    for (const auto& [state, flat] : place.first->states) {
      const Item part =
          reshaped(joined({{flat, place.second, shard->size()}}, 0), shard->box.shape);
      patches[shard->weight][state].push_back(
          {part, Box::whole(shard->box.shape), shard->box.offset});
    }
  }
  NamedStates states(weights.size());
  for (size_t at = 0; at < weights.size(); ++at) {
    const Dims& shape = weights[at].item.spec->shape;
    for (auto& [state, parts] : patches[at]) {
      const Item like = parts[0].item;
      int64_t covered = 0;
      for (const Patch& part : parts)
        covered += part.item.spec->dtype == like.spec->dtype ? part.from.volume() : 0;
      if (covered != volume(shape))
        fail(Fault::kInvalid, "only a part of {} has its {}", quote(weights[at].name),
             printable(state));
      states[at][state] = patchwork(like, shape, std::move(parts));
    }
  }
  return states;
}

}  // namespace

std::optional<NamedStates> states_in_buffers(CheckpointBuilder& builder,
                                             const BufferCollector& buffers,
                                             const std::vector<NamedWeight>& weights,
                                             const RegistrationOrder& order, std::string& why) {
  try {
    const std::vector<Buffer> all = buffers.buffers();
    ShardFinder finder(builder, weights, order);
    return states_at(places_of(builder, finder, all, weights), weights);
  } catch (const Error& error) {
    if (error.fault() != Fault::kInvalid) throw;
    why = fmt::format("the distributed optimizer's buffers have no names, and {}", error.what());
    return std::nullopt;
  }
}

}  // namespace shardkeep::megatron
