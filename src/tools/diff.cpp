#include "tools/diff.h"

#include <unordered_map>

#include "base/json.h"
#include "catalog/copy_choice.h"
#include "engine/compare.h"
#include "engine/copies.h"
#include "tools/literal.h"

namespace shardkeep {
namespace {

using Cause = Difference::Cause;

int count_copies(const Entry& entry) { return keeps_copies(entry) ? entry.copies->count() : 1; }

// Copy 0 goes by the plain name. With `lists_all`, each further copy is listed too, to be compared
// with the other checkpoint's copy of that number, or with its only one.
void list_copies(std::vector<Listed>& items, const Checkpoint& other, bool lists_all) {
  for (size_t at = 0, end = items.size(); at < end; ++at) {
    const Entry& entry = *items[at].entry;
    const Entry* twin = other.catalog.find(entry.name);
    const int count = std::max(count_copies(entry), twin != nullptr ? count_copies(*twin) : 1);
    if (keeps_copies(entry)) items[at].item = entry.copies->numbered(0);
    for (int number = 1; lists_all && twin != nullptr && number < count; ++number) {
      const Item item = keeps_copies(entry) ? entry.copies->numbered(number) : entry.item;
      items.push_back({name_on_rank(entry.name, number), item, &entry});
    }
  }
}

// Where both were saved by as many ranks, each rank's copy of a buffer is compared as well. An
// export has only the lowest rank's.
std::vector<Listed> items_of(const Checkpoint& checkpoint, const Checkpoint& other) {
  std::vector<Listed> items = list_items(checkpoint.catalog, checkpoint.world_size);
  list_copies(items, other, checkpoint.format == other.format);
  if (checkpoint.world_size != other.world_size) return items;
  for (const Entry& entry : checkpoint.catalog.entries()) {
    const Entry* twin = other.catalog.find(entry.name);
    if (twin == nullptr || entry.copies || twin->copies) continue;
    const auto [least, most] = std::minmax(entry.spec().scope, twin->spec().scope);
    if (most != Scope::kBuffer || (least != most && checkpoint.format != other.format)) continue;
    for (int rank = 1; rank < checkpoint.world_size; ++rank) {
      const auto item = entry.of_rank ? entry.of_rank(rank) : std::nullopt;
      items.push_back({name_on_rank(entry.name, rank), item.value_or(entry.item), &entry});
    }
  }
  return items;
}

// Whether `other` has it under another of its names, and is of a format that keeps only one.
bool is_dropped_tie(const Entry& entry, const Checkpoint& other) {
  if (!other.drops_ties || entry.spec().kind != Kind::kTensor) return false;
  return !entry.tied_to.empty() && other.catalog.find(entry.tied_to) != nullptr;
}

std::string versus(std::string_view a, std::string_view b) { return fmt::format("{} vs {}", a, b); }

// Long values are shown from just before the place where they differ.
std::string versus_values(const std::string& json_a, const std::string& json_b) {
  constexpr size_t kShown = 40;
  const std::string a = python_literal(json_a, kGiB);
  const std::string b = python_literal(json_b, kGiB);
  const auto alike = static_cast<size_t>(std::ranges::mismatch(a, b).in1 - a.begin());
  size_t from = alike < kShown * 3 / 4 ? 0 : alike - (kShown / 2);
  while (from > 0 && (a[from] & 0xC0) == 0x80) --from;  // Not inside a UTF-8 character.
  const auto part = [&](const std::string& text) {
    return (from > 0 ? "..." : "") + shorten(std::string_view(text).substr(from), kShown);
  };
  return versus(part(a), part(b));
}

// The order of a dict's keys is no part of it.
bool same_value(const std::string& a, const std::string& b) {
  if (a.size() != b.size() || a == b) return a == b;
  return interpreting("a plain value",
                      [&] { return dump_json(parse_json(a)) == dump_json(parse_json(b)); });
}

// What can be told without reading a tensor.
std::optional<Difference> plain_difference(const Listed& a, const Listed& b) {
  const Spec& x = *a.item.spec;
  const Spec& y = *b.item.spec;
  if (x.kind != y.kind) return {{a.name, Cause::kKind, versus(to_string(x), to_string(y))}};
  if (x.shape != y.shape) {
    return {{a.name, Cause::kShape, versus(to_string(x.shape), to_string(y.shape))}};
  }
  if (x.dtype != y.dtype && !(is_float(x.dtype) && is_float(y.dtype))) {
    return {{a.name, Cause::kDType, versus(name_of(x.dtype), name_of(y.dtype))}};
  }
  if (x.kind == Kind::kValue && !same_value(a.item.json(), b.item.json())) {
    return {{a.name, Cause::kValues, versus_values(a.item.json(), b.item.json())}};
  }
  return std::nullopt;
}

std::optional<Difference> tensor_difference(const Pair& pair, const Mismatch& mismatch) {
  const DType a = pair.a.item->spec->dtype;
  const DType b = pair.b.item->spec->dtype;
  if (a == b && mismatch.count == 0) return std::nullopt;
  std::string detail = a == b ? "" : versus(name_of(a), name_of(b)) + "; ";
  if (mismatch.count == 0) {
    detail += "the values are equal";
  } else {
    detail += fmt::format("in {} of {} elements", mismatch.count, pair.region.size());
    if (pair.region.size() > 1)
      detail += ", first at " + to_string(index_at(pair.region.box, mismatch.first));
    if (mismatch.largest) detail += fmt::format(", by up to {:.3g}", *mismatch.largest);
  }
  return {{std::string(pair.name), a == b ? Cause::kValues : Cause::kDType, detail}};
}

}  // namespace

Comparison diff(const Checkpoint& first, const Checkpoint& second, const IoOptions& io,
                const std::function<void(int64_t)>& announce) {
  const auto respelled_first = spelled_as(first, top_level_keys(second.catalog));
  const Checkpoint& a = respelled_first ? *respelled_first : first;
  const auto respelled_second = spelled_as(second, top_level_keys(a.catalog));
  const Checkpoint& b = respelled_second ? *respelled_second : second;
  const std::vector<Listed> left = items_of(a, b);
  const std::vector<Listed> right = items_of(b, a);
  std::unordered_map<std::string_view, const Listed*> unmatched;
  for (const Listed& item : right) unmatched[item.name] = &item;

  Comparison result;
  std::vector<Pair> pairs;
  int64_t bytes = 0;
  for (const Listed& item : left) {
    const auto other = unmatched.extract(item.name);
    if (other.empty()) {
      if (is_dropped_tie(*item.entry, b)) continue;
      result.differences.push_back({item.name, Cause::kOnlyInA, to_string(*item.item.spec)});
      continue;
    }
    ++result.compared;
    if (auto difference = plain_difference(item, *other.mapped())) {
      result.differences.push_back(std::move(*difference));
    } else if (item.item.spec->kind == Kind::kTensor) {
      pairs.push_back({item.name,
                       {&a.sources, &item.item},
                       {&b.sources, &other.mapped()->item},
                       Region::of(Box::whole(item.item.spec->shape))});
      bytes += item.item.spec->bytes();
    }
  }
  for (const Listed& item : right) {
    if (unmatched.contains(item.name) && !is_dropped_tie(*item.entry, a)) {
      result.differences.push_back({item.name, Cause::kOnlyInB, to_string(*item.item.spec)});
    }
  }
  announce(bytes);
  const std::vector<Mismatch> mismatches = compare(pairs, io);
  for (size_t i = 0; i < pairs.size(); ++i) {
    if (auto difference = tensor_difference(pairs[i], mismatches[i])) {
      result.differences.push_back(std::move(*difference));
    }
  }
  std::ranges::stable_sort(result.differences, {}, &Difference::name);
  return result;
}

}  // namespace shardkeep
