#include "guide/regroup.h"

#include "base/numbers.h"
#include "guide/alternation.h"
#include "guide/cuts.h"
#include "tensor/views.h"

namespace shardkeep {
namespace {

// What each group has of each section.
Dims widths_in(const Rule& rule, int64_t size, int64_t groups) {
  Dims widths = in_proportion(size, rule.sections);
  for (int64_t& width : widths) {
    if (width % groups != 0 || width == 0)
      fail(Fault::kInvalid, "a section of {} cannot be cut into {} groups", width, groups);
    width /= groups;
  }
  return widths;
}

std::vector<Item> unfuse(const Rule& rule, const Item& fused, int64_t groups) {
  const size_t dim = rule.dim_in(fused.spec->shape);
  const int64_t size = fused.spec->shape[dim];
  std::vector<Item> sections;
  int64_t begin = 0;
  for (const int64_t width : widths_in(rule, size, groups)) {
    std::vector<Slab> slabs;
    for (int64_t at = begin; at < size; at += size / groups) slabs.push_back({fused, at, width});
    sections.push_back(joined(slabs, dim));
    begin += width;
  }
  return sections;
}

Item fuse(const Rule& rule, const std::vector<Item>& sections, int64_t groups) {
  const Spec& first = *sections[0].spec;
  const size_t dim = rule.dim_in(first.shape);
  Dims sizes;
  int64_t size = 0;
  for (const Item& section : sections) {
    Dims shape = section.spec->shape;
    if (shape.size() == first.shape.size())
      sizes.push_back(std::exchange(shape[dim], first.shape[dim]));
    if (shape != first.shape || section.spec->dtype != first.dtype)
      fail(Fault::kInvalid, "{} and {} cannot be fused", to_string(first),
           to_string(*section.spec));
    size = checked_add(size, sizes.back());
  }
  Dims expected;
  ignore_errors([&] { expected = in_proportion(size, rule.sections); });
  if (sizes != expected) {
    fail(Fault::kInvalid, "its parts have the sizes {}, which are not in the proportions {}",
         to_string(sizes), to_string(rule.sections));
  }
  const Dims widths = widths_in(rule, size, groups);
  std::vector<Slab> slabs;
  for (int64_t group = 0; group < groups; ++group) {
    for (size_t i = 0; i < sections.size(); ++i)
      slabs.push_back({sections[i], group * widths[i], widths[i]});
  }
  return joined(slabs, dim);
}

// Puts the sections end to end that have a dimension of their own, or the other way round.
Item restacked(const Rule& rule, const Item& item, bool is_stacked) {
  const Dims& given = item.spec->shape;
  const size_t dim = rule.dim_in(given);
  const int64_t count = std::ssize(rule.sections);
  if (is_stacked ? dim + 1 == given.size() || given[dim] != count : given[dim] % count != 0) {
    fail(Fault::kInvalid, "its shape {} does not have {} sections in dimension {}",
         to_string(given), count, dim);
  }
  Dims shape(std::span(given.begin(), dim));
  if (!is_stacked) shape.push_back(count);
  shape.push_back(is_stacked ? count * given[dim + 1] : given[dim] / count);
  for (size_t d = dim + (is_stacked ? 2 : 1); d < given.size(); ++d) shape.push_back(given[d]);
  return reshaped(item, shape);
}

// `items` are those of the names on the left.
void check_size(const Rule& rule, const std::vector<Item>& items) {
  if (!rule.size) return;
  int64_t size = 0;
  for (const Item& item : items) size += item.spec->shape[rule.dim_in(item.spec->shape)];
  if (size == *rule.size) return;
  fail(Fault::kInvalid,
       "it has the size {} in dimension {}, and not {}. Is the config that of this model, and is "
       "this the whole model, not one rank's part?",
       size, rule.dim, *rule.size);
}

// Within a head of size d, rotary pair i is the elements 2i and 2i+1 on the left, and i and i+d/2
// on the right. `items` are those of the names on the right.
void reorder_pairs(const Rule& rule, std::vector<Item>& items, bool forward) {
  for (size_t i = 0; i < rule.rotary.size(); ++i) {
    const int64_t head = rule.rotary[i];
    if (head == 0 || items[i].spec->bytes() == 0) continue;
    const size_t dim = rule.dim_in(items[i].spec->shape);
    const int64_t size = items[i].spec->shape[dim];
    if (head % 2 != 0 || size % head != 0)
      fail(Fault::kInvalid, "{} elements are not heads of {} with pairs in them", size, head);
    std::vector<Slab> heads;
    for (int64_t at = 0; at < size; at += head) {
      const Item own = joined({{items[i], at, head}}, dim);
      heads.push_back({(forward ? separated : alternated)(own, dim, 2), 0, head});
    }
    items[i] = joined(heads, dim);
  }
}

}  // namespace

std::vector<Item> regroup(const Rule& rule, Direction direction, std::vector<Item> items) {
  const bool forward = direction == Direction::kForward;
  const auto transpose_all = [&] { std::ranges::transform(items, items.begin(), transposed); };
  if (rule.transpose && !forward) transpose_all();
  if (forward && rule.is_stack) items[0] = restacked(rule, items[0], true);
  forward ? check_size(rule, items) : reorder_pairs(rule, items, forward);
  if (items.size() > 1) {
    items = {fuse(rule, items, rule.groups)};
  } else if ((forward ? rule.right : rule.left).size() > 1) {
    items = unfuse(rule, items[0], rule.groups);
  } else if (rule.interleaved) {
    const size_t dim = rule.dim_in(items[0].spec->shape);
    widths_in(rule, items[0].spec->shape[dim], 1);  // Fails unless the sections fit.
    items = {(forward ? alternated : separated)(items[0], dim, std::ssize(rule.sections))};
  } else if (rule.groups > 1) {  // Interleaved on the left, and end to end on the right.
    items = {
        fuse(rule, unfuse(rule, items[0], forward ? rule.groups : 1), forward ? 1 : rule.groups)};
  }
  forward ? reorder_pairs(rule, items, forward) : check_size(rule, items);
  if (!forward && rule.is_stack) items[0] = restacked(rule, items[0], false);
  if (rule.transpose && forward) transpose_all();
  return items;
}

}  // namespace shardkeep
