#include "guide/traced.h"

#include <set>

#include "base/json.h"
#include "tensor/items.h"
#include "tensor/views.h"

namespace shardkeep {
namespace {

// Each step of a view is a call when it is read, and each view an entry in memory.
constexpr int kDeepestView = 32;
constexpr size_t kMostViews = size_t{1} << 22U;

size_t dimension_in(const Json& json, const Item& item) {
  return static_cast<size_t>(json_int(json, 0, std::ssize(item.spec->shape) - 1));
}

Dims numbers_of_view(const Json& json) {
  Dims numbers;
  for (const Json& number : json.get_ref<const Json::array_t&>())
    numbers.push_back(json_int(number));
  check_shape(numbers);
  return numbers;
}

Item slice_view(const Item& item, const Json& view) {
  const size_t dim = dimension_in(view.at(2), item);
  const int64_t begin = json_int(view.at(3));
  const int64_t size = json_int(view.at(4));
  if (size > item.spec->shape[dim] - begin)
    fail(Fault::kInvalid, "{} is too small to be cut so", to_string(*item.spec));
  return joined({{item, begin, size}}, dim);
}

Item permute_view(const Item& item, const Dims& order) {
  const std::set<int64_t> distinct(order.begin(), order.end());
  if (order.size() != item.spec->shape.size() || distinct.size() != order.size() ||
      std::ranges::any_of(order, [&](int64_t dim) { return dim >= std::ssize(order); }))
    fail(Fault::kInvalid, "{} has no dimensions {}", to_string(*item.spec), to_string(order));
  return permuted(item, order);
}

// Evaluates the views of one layer, whose number takes the place of "{n}" in their names.
class ViewEvaluator {
 public:
  ViewEvaluator(const Catalog& catalog, std::string_view prefix, std::string number,
                Deriver& deriver)
      : catalog_(catalog), prefix_(prefix), number_(std::move(number)), deriver_(deriver) {}

  std::optional<TracedEntry> make(const std::string& key, const Json& view) const {
    TracedEntry made;
    std::vector<std::string> absent;
    find_inputs(view, made.inputs, absent, 0);
    if (made.inputs.empty()) return std::nullopt;
    const Entry& first = catalog_.entries()[made.inputs[0]];
    const std::string name = name_of_key(key);
    if (!absent.empty()) {
      fail(Fault::kInvalid, "{} is made of {} and of {}, which is not there", quote(name),
           quote(first.name), quote(absent[0]));
    }
    made.entry = first;
    if (!view.is_string()) {
      made.entry = {.history = first.history, .attachments = first.attachments};
      try {
        made.entry.item = item_of(view);
      } catch (const Error& error) {
        fail(error.fault(), "{} cannot become {}: {}", quote(first.name), quote(name),
             error.what());
      }
    }
    made.entry.name = name;
    if (name != first.name || !view.is_string()) {
      const size_t more = made.inputs.size() - 1;
      made.entry.add_history(
          fmt::format("from {}{}", first.name, more > 0 ? fmt::format(" and {} more", more) : ""));
    }
    return made;
  }

 private:
  std::string name_of_key(std::string key) const {
    if (const size_t at = key.find("{n}"); !number_.empty() && at != std::string::npos)
      key.replace(at, 3, number_);
    return std::string(prefix_) + escape_key(key);
  }

  void find_inputs(const Json& view, std::vector<size_t>& inputs, std::vector<std::string>& absent,
                   int depth) const {
    if (depth > kDeepestView) fail(Fault::kDamaged, "a view is nested too deeply");
    if (view.is_string()) {
      std::string name = name_of_key(view);
      const Entry* entry = catalog_.find(name);
      if (entry == nullptr || entry->spec().kind != Kind::kTensor)
        return absent.push_back(std::move(name));
      if (inputs.empty() || inputs.back() != catalog_.position(*entry))
        inputs.push_back(catalog_.position(*entry));
    } else if (view.at(0) == "cat") {
      for (const Json& part : view.at(1).get_ref<const Json::array_t&>())
        find_inputs(part, inputs, absent, depth + 1);
    } else {
      find_inputs(view.at(1), inputs, absent, depth + 1);
    }
  }

  Item item_of(const Json& view) const {
    if (view.is_string()) return catalog_.find(name_of_key(view))->item;
    if (view.at(0) == "cat") return concatenated(view);
    const Item item = item_of(view.at(1));
    if (view.at(0) == "slice") return slice_view(item, view);
    const Dims numbers = numbers_of_view(view.at(2));
    if (view.at(0) == "permute") return permute_view(item, numbers);
    if (view.at(0) == "zeros") return deriver_.zeros(tensor_spec(item.spec->dtype, numbers));
    if (view.at(0) != "reshape") fail(Fault::kDamaged, "a view has an unknown step");
    if (volume(numbers) != volume(item.spec->shape))
      fail(Fault::kInvalid, "{} cannot be viewed as {}", to_string(*item.spec), to_string(numbers));
    return reshaped(item, numbers);
  }

  Item concatenated(const Json& view) const {
    std::vector<Slab> slabs;
    for (const Json& part : view.at(1)) slabs.push_back({item_of(part)});
    if (slabs.empty()) fail(Fault::kDamaged, "a view joins nothing");
    const Spec first = *slabs[0].item.spec;
    const size_t dim = dimension_in(view.at(2), slabs[0].item);
    for (Slab& slab : slabs) {
      Dims shape = slab.item.spec->shape;
      if (shape.size() == first.shape.size())
        slab.size = std::exchange(shape[dim], first.shape[dim]);
      if (shape != first.shape || slab.item.spec->dtype != first.dtype) {
        fail(Fault::kInvalid, "{} and {} cannot be joined", to_string(first),
             to_string(*slab.item.spec));
      }
    }
    return joined(slabs, dim);
  }

  const Catalog& catalog_;
  std::string_view prefix_;
  std::string number_;
  Deriver& deriver_;
};

}  // namespace

std::vector<TracedEntry> apply_views(const Catalog& catalog, std::string_view prefix,
                                     std::string_view views, Deriver& deriver) {
  std::vector<TracedEntry> made;
  size_t count = 0;
  try {
    for (const Json& group : parse_json(views)) {
      for (const Json& number : group.value("for", Json::array({""}))) {
        const ViewEvaluator evaluator(catalog, prefix, number, deriver);
        for (const auto& [key, view] : group.at("tensors").get_ref<const Json::object_t&>()) {
          if (++count > kMostViews) fail(Fault::kDamaged, "a model's record has too many views");
          if (auto entry = evaluator.make(key, view)) made.push_back(std::move(*entry));
        }
      }
    }
  } catch (const Json::exception& error) {
    fail(Fault::kDamaged, "the views of a model's record are damaged: {}", printable(error.what()));
  }
  std::ranges::stable_sort(made, {}, [](const TracedEntry& one) { return one.inputs[0]; });
  return made;
}

std::vector<TracedEntry> translate_by_views(const Catalog& catalog, std::string_view prefix,
                                            std::string_view views, Deriver& deriver) {
  std::vector<TracedEntry> all = apply_views(catalog, prefix, views, deriver);
  std::vector<bool> is_taken(catalog.entries().size());
  for (const TracedEntry& made : all) {
    for (const size_t input : made.inputs) is_taken[input] = true;
  }
  for (const TracedEntry& made : all) {
    const Entry* other = catalog.find(made.entry.name);
    if (other == nullptr || is_taken[catalog.position(*other)]) continue;
    fail(Fault::kInvalid, "{} is there, and would also be made of {}", quote(other->name),
         quote(catalog.entries()[made.inputs[0]].name));
  }
  for (size_t at = 0; at < is_taken.size(); ++at) {
    if (!is_taken[at]) all.push_back({catalog.entries()[at], {at}});
  }
  std::ranges::stable_sort(all, {}, [](const TracedEntry& one) { return one.inputs[0]; });
  return all;
}

int64_t count_views(std::string_view views) {
  size_t count = 0;
  for (const Json& group : parse_json(views))
    count += group.value("for", Json::array({""})).size() * group.value("tensors", Json()).size();
  return static_cast<int64_t>(count);
}

std::vector<Entry> entries_of(std::vector<TracedEntry> traced) {
  std::vector<Entry> entries;
  entries.reserve(traced.size());
  for (TracedEntry& one : traced) entries.push_back(std::move(one.entry));
  find_ties(entries);
  return entries;
}

}  // namespace shardkeep
