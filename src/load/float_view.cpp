#include "load/float_view.h"

#include <set>

#include "catalog/dequantize.h"

namespace shardkeep {

std::optional<FloatView> FloatView::for_state(const Checkpoint& stored, const State& state) {
  const std::vector<QuantizedWeight> weights = quantized_weights(stored);
  if (!can_dequantize(weights)) return std::nullopt;
  std::set<std::pair<std::string_view, DType>> codes;
  std::set<std::string_view> scales;
  for (const QuantizedWeight& weight : weights) {
    codes.emplace(top_level_key(weight.codes->name), weight.codes->spec().dtype);
    scales.insert(weight.scales[0]->name);
  }
  for (const LiveEntry& live : state.entries()) {
    const Spec& spec = state.layout_of(live).spec;
    if (spec.kind != Kind::kTensor) continue;
    // Masks and other buffers may be bytes too, so only an 8-bit float tells by its dtype alone.
    const bool is_codes = codes.contains({top_level_key(live.name), spec.dtype}) &&
                          (is_float(spec.dtype) || live.name.ends_with("_blocks"));
    if (is_codes || scales.contains(live.name) || live.name.ends_with("_scale_inv"))
      return std::nullopt;
  }
  FloatView view;
  view.checkpoint_ = dequantized(stored);
  const Catalog& floats = view.checkpoint_.catalog;
  const auto place_of = [&](const std::string& name) {
    const Entry* entry = floats.find(name);
    return entry == nullptr ? 0 : floats.position(*entry);
  };
  for (const Entry& entry : stored.catalog.entries()) view.places_.push_back(place_of(entry.name));
  for (const QuantizedWeight& weight : weights) {
    const size_t place = place_of(weight.name);
    view.places_[stored.catalog.position(*weight.codes)] = place;
    for (const Entry* scale : weight.scales) view.places_[stored.catalog.position(*scale)] = place;
  }
  return view;
}

std::string FloatView::stored_uses(const std::string& uses) const {
  std::string all;
  for (const size_t place : places_) all.push_back(uses[place]);
  return all;
}

}  // namespace shardkeep
