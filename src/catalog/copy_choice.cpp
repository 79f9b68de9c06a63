#include "catalog/copy_choice.h"

#include <map>

#include "base/text.h"
#include "engine/copies.h"
#include "guide/pads_and_ties.h"
#include "tensor/views.h"

namespace shardkeep {
namespace {

// `copy` has the stored shape. A guide makes a smaller one by averaging, and by dropping padding.
Item fitted(Item copy, const Entry& entry, const Dims& shape, Deriver& deriver) {
  if (copy.spec->shape.size() > shape.size()) {
    std::vector<Entry> stacked = {{entry.name + std::string(kByRankSuffix), copy}};
    average_saved_copies(stacked, deriver);
    copy = stacked[0].item;
  }
  if (copy.spec->shape == shape) return copy;
  const Box kept = Box::whole(shape);
  return patchwork(copy, shape, {{copy, kept, kept.offset}});
}

std::optional<int> number_for(const std::string& name, const CopyChoices& choices) {
  for (const auto& [glob, number] : choices) {
    if (Selection{{glob}, {}}.chooses(name)) return number;
  }
  return std::nullopt;
}

void check_number(const std::string& name, int number, int count) {
  if (number < count) return;
  fail(Fault::kInvalid, "copy {} of {} is chosen, but its copies have the numbers 0 to {}", number,
       quote(name), count - 1);
}

// Returns the chosen copy of a buffer, for which the lowest rank's would otherwise serve.
Item chosen_buffer(const Entry& entry, int number, int world_size) {
  int count = 0;
  for (int rank = 0; rank < world_size; ++rank) {
    const auto item = entry.of_rank(rank);
    if (item && count++ == number) return *item;
  }
  check_number(entry.name, number, count);
  return entry.item;
}

}  // namespace

bool keeps_copies(const Entry& entry) {
  return entry.copies && entry.copies->tied_names().empty() && !entry.is_chosen && !entry.as_saved;
}

void replace_copies(Checkpoint& checkpoint,
                    const std::function<std::optional<Item>(const Entry&)>& pick) {
  std::vector<Entry> entries = checkpoint.catalog.entries();
  Deriver deriver(checkpoint.sources);
  using Key = std::pair<const Copies*, std::string>;
  std::map<Key, std::optional<Item>> picked;
  std::map<std::tuple<const Content*, int64_t, Dims>, Item> made;
  for (Entry& entry : entries) {
    if (!entry.copies) continue;
    const bool goes_by_name = !entry.copies->tied_names().empty();
    const auto [known, added] =
        picked.try_emplace(Key(entry.copies.get(), goes_by_name ? entry.name : ""));
    if (added) known->second = pick(entry);
    const std::optional<Item>& copy = known->second;
    if (!copy) continue;
    const auto fit = [&](const Item& like) {
      const auto [found, is_new] =
          made.try_emplace({copy->content.get(), copy->key, like.spec->shape});
      if (is_new) found->second = fitted(*copy, entry, like.spec->shape, deriver);
      return found->second;
    };
    entry.item = entry.as_saved ? fit(entry.item) : *copy;
    if (entry.as_saved) entry.as_saved = fit(*entry.as_saved);
  }
  checkpoint.catalog = Catalog(std::move(entries));
}

void choose_copies(Checkpoint& checkpoint, const CopyChoices& choices) {
  if (choices.empty()) return;
  std::vector<Entry> entries = checkpoint.catalog.entries();
  std::map<const Copies*, int> numbers;
  for (Entry& entry : entries) {
    const bool is_buffer =
        entry.of_rank && entry.spec().scope == Scope::kBuffer && entry.spec().kind == Kind::kTensor;
    if (!entry.copies && !is_buffer) continue;
    auto number = number_for(entry.name, choices);
    if (!number && entry.copies) number = number_for(entry.copies->name(), choices);
    if (!number) continue;
    if (is_buffer) {
      entry.item = chosen_buffer(entry, *number, checkpoint.world_size);
      entry.is_chosen = true;
    } else {
      if (entry.copies->tied_names().empty())
        check_number(entry.name, *number, entry.copies->count());
      numbers.try_emplace(entry.copies.get(), *number);
    }
  }
  for (Entry& entry : entries) {
    const auto found = numbers.find(entry.copies.get());
    if (found == numbers.end()) continue;
    entry.is_chosen = true;
    entry.add_history(fmt::format("copy {}", found->second));
  }
  checkpoint.catalog = Catalog(std::move(entries));
  replace_copies(checkpoint, [&](const Entry& entry) -> std::optional<Item> {
    if (!entry.is_chosen) return std::nullopt;
    return entry.copies->numbered(numbers.at(entry.copies.get()));
  });
}

}  // namespace shardkeep
