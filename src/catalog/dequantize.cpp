#include "catalog/dequantize.h"

#include <cmath>
#include <cstring>
#include <map>
#include <unordered_set>

#include "base/text.h"
#include "catalog/quantization.h"
#include "engine/derived.h"
#include "engine/read.h"
#include "guide/finder.h"
#include "kernels/cast.h"
#include "kernels/isa.h"
#include "tensor/items.h"
#include "tensor/views.h"

namespace shardkeep {
namespace {

// Every 4-bit float is an E4M3 number too. This has the two codes for each byte, low half first.
constexpr auto kWidenedPairs = [] {
  constexpr std::array<uint8_t, 8> kCodes = {0, 0x30, 0x38, 0x3c, 0x40, 0x44, 0x48, 0x4c};
  const auto widen = [&](size_t half) { return std::byte(kCodes.at(half % 8) | (half / 8 << 7U)); };
  std::array<std::array<std::byte, 2>, 256> pairs{};
  for (size_t byte = 0; byte < pairs.size(); ++byte)
    pairs.at(byte) = {widen(byte % 16), widen(byte / 16)};
  return pairs;
}();

// Computes parts of one weight. Its codes and its scales have the same number of dimensions.
struct ScaledTensor {
  std::string name;
  Item codes;
  Item scales;
  Dims block;
  DType dtype;
  // For MXFP4, the exponent 255 means 2^128 as any other does, though float32 cannot hold that.
  bool has_top_exponent = false;

  void operator()(const Sources& sources, const Region& region, std::span<std::byte> out) const {
    std::byte* to = out.data();
    for_each_box(region, [&](const Box& box) {
      compute(sources, box, to);
      to += box.volume() * size_of(dtype);
    });
  }

  bool is_4_bit() const { return !is_float(codes.spec->dtype); }

  // Returns a byte for each number of `box`, which it first widens to whole bytes of the file.
  std::unique_ptr<std::byte[]> read_codes(const Sources& sources, Box& box) const {
    Box stored = box;
    if (is_4_bit()) {
      stored.offset.back() /= 2;
      stored.shape.back() = ceil_div(box.end(box.shape.size() - 1), 2) - stored.offset.back();
      box.offset.back() = 2 * stored.offset.back();
      box.shape.back() = 2 * stored.shape.back();
    }
    auto bytes = std::make_unique_for_overwrite<std::byte[]>(static_cast<size_t>(box.volume()));
    std::byte* const from = bytes.get() + (box.volume() - stored.volume());
    read_box(sources, name, codes, stored, codes.spec->dtype, from, IoOptions::serial());
    for (int64_t i = 0, count = is_4_bit() ? stored.volume() : 0; i < count; ++i)
      std::memcpy(bytes.get() + (2 * i), kWidenedPairs[static_cast<size_t>(from[i])].data(), 2);
    return bytes;
  }

  std::vector<float> read_scales(const Sources& sources, const Box& grid) const {
    std::vector<float> factors(static_cast<size_t>(grid.volume()));
    if (scales.spec->dtype != DType::kUInt8) {
      read_box(sources, name, scales, grid, DType::kFloat32,
               reinterpret_cast<std::byte*>(factors.data()), IoOptions::serial());
      return factors;
    }
    static const auto kPowers = [] {
      std::array<float, 256> powers{};
      for (size_t i = 0; i < powers.size(); ++i)
        powers.at(i) = std::ldexp(1.0F, static_cast<int>(i) - 127);
      return powers;
    }();
    std::vector<std::byte> exponents(factors.size());
    read_box(sources, name, scales, grid, DType::kUInt8, exponents.data(), IoOptions::serial());
    std::ranges::transform(exponents, factors.begin(),
                           [](std::byte byte) { return kPowers[static_cast<size_t>(byte)]; });
    return factors;
  }

  void scale(float* to, const std::byte* from, int64_t count, float factor) const {
    const DType type = is_4_bit() ? DType::kFloat8E4M3 : codes.spec->dtype;
    const bool is_top = has_top_exponent && std::isinf(factor);
    if (type == DType::kFloat8E4M3) {
      kernels().scale_e4m3(to, from, count, is_top ? 0x1p127F : factor);
      if (!is_top) return;
      factor = 2;
    } else {
      cast(reinterpret_cast<std::byte*>(to), DType::kFloat32, from, type, count);
    }
    for (int64_t i = 0; i < count; ++i) to[i] *= factor;
  }

  void compute(const Sources& sources, const Box& box, std::byte* to) const {
    const size_t last = block.size() - 1;
    Box grid = box;
    for (size_t d = 0; d <= last; ++d) {
      grid.offset[d] = box.offset[d] / block[d];
      grid.shape[d] = ceil_div(box.end(d), block[d]) - grid.offset[d];
    }
    const std::vector<float> factors = read_scales(sources, grid);
    Box held = box;
    const auto bytes = read_codes(sources, held);
    const int64_t width = box.shape[last];
    std::vector<float> values(static_cast<size_t>(width));
    for (int64_t row = 0, rows = box.volume() / width; row < rows; ++row) {
      Dims cell = index_at(box, row * width);
      for (size_t d = 0; d <= last; ++d) cell[d] /= block[d];
      const float* factor = factors.data() + count_before(grid, cell);
      const std::byte* from =
          bytes.get() + (row * held.shape[last]) + (box.offset[last] - held.offset[last]);
      int64_t room = block[last] - (box.offset[last] % block[last]);
      for (int64_t at = 0; at < width; room = block[last]) {
        const int64_t count = std::min(room, width - at);
        scale(values.data() + at, from + at, count, *factor++);
        at += count;
      }
      cast(to + (row * width * size_of(dtype)), dtype,
           reinterpret_cast<const std::byte*>(values.data()), DType::kFloat32, width);
    }
  }
};

Item values_of(const QuantizedWeight& weight, DType dtype, Deriver& deriver) {
  const bool is_mxfp4 = weight.scheme == QuantizedWeight::kMxfp4;
  ScaledTensor tensor{weight.codes->name,
                      weight.codes->item,
                      weight.scales[0]->item,
                      weight.block,
                      dtype,
                      is_mxfp4};
  if (const Dims& shape = weight.codes->spec().shape; is_mxfp4)
    tensor.codes = reshaped(tensor.codes, {shape[0], shape[1], shape[2] * shape[3]});
  Spec spec = tensor_spec(dtype, tensor.codes.spec->shape, weight.codes->spec().type);
  if (tensor.is_4_bit()) spec.shape.back() *= 2;
  check_shape(spec.shape);
  Dims grid = spec.shape;
  for (size_t d = 0; d < grid.size(); ++d) grid[d] = ceil_div(grid[d], weight.block[d]);
  tensor.scales = reshaped(tensor.scales, grid);
  const Item item = deriver.computed(spec, tensor);
  return is_mxfp4 ? transposed(item) : item;
}

// The dtype of most of the numbers that are not quantized.
DType usual_dtype(const Catalog& catalog) {
  std::map<DType, int64_t> counts{{DType::kBFloat16, 0}};
  for (const Entry& entry : catalog.entries()) {
    const Spec& spec = entry.spec();
    if (is_float(spec.dtype) && size_of(spec.dtype) > 1 && !is_scale(entry) &&
        top_level_key(entry.name) != "optimizer")
      counts[spec.dtype] += volume(spec.shape);
  }
  return std::ranges::max_element(counts, {}, [](const auto& one) { return one.second; })->first;
}

std::set<Identity> identities_of(const std::vector<const Entry*>& entries) {
  std::set<Identity> identities;
  for (const Entry* entry : entries) identities.insert(identity_of(entry->item));
  return identities;
}

// The first of `weights` that `after` has neither left out, nor kept as it was with its scales.
const QuantizedWeight* first_parted(const std::vector<QuantizedWeight>& weights,
                                    const Checkpoint& after) {
  std::map<Identity, QuantizedWeight> kept;
  for (QuantizedWeight& weight : quantized_weights(after))
    kept.emplace(identity_of(weight.codes->item), std::move(weight));
  std::set<Identity> present;
  for (const Entry& entry : after.catalog.entries()) present.insert(identity_of(entry.item));
  std::unordered_set<std::string_view> left_out;
  for (const LeftOut& out : after.left_out) left_out.insert(out.name);
  const auto parted = std::ranges::find_if(weights, [&](const QuantizedWeight& weight) {
    const Identity identity = identity_of(weight.codes->item);
    if (weight.scales.empty() ||
        (!present.contains(identity) && left_out.contains(weight.codes->name)))
      return false;
    const auto found = kept.find(identity);
    return found == kept.end() || found->second.scheme != weight.scheme ||
           found->second.scales.empty() ||
           !found->second.scales[0]->item.same_as(weight.scales[0]->item) ||
           identities_of(found->second.scales) != identities_of(weight.scales);
  });
  return parted == weights.end() ? nullptr : &*parted;
}

}  // namespace

Checkpoint dequantized(Checkpoint checkpoint, DType dtype) {
  const std::vector<QuantizedWeight> weights = quantized_weights(checkpoint);
  if (!can_dequantize(weights)) return checkpoint;
  const Catalog& catalog = checkpoint.catalog;
  const DType usual = dtype == DType::kFloat32 ? usual_dtype(catalog) : dtype;
  std::vector<Entry> entries = catalog.entries();
  Deriver deriver(checkpoint.sources);
  std::map<std::pair<Identity, Identity>, Item> made;  // So that ties stay.
  for (const QuantizedWeight& weight : weights) {
    Item& item = made[{identity_of(weight.codes->item), identity_of(weight.scales[0]->item)}];
    if (!item.spec) item = trained_in(values_of(weight, dtype, deriver), usual);
    Entry& entry = entries[catalog.position(*weight.codes)];
    entry.name = weight.name;
    entry.item = item;
    entry.of_rank = {};
    entry.as_saved.reset();
    entry.copies.reset();
    entry.add_history("dequantized");
    for (const Entry* scale : weight.scales) entries[catalog.position(*scale)].item = {};
  }
  std::erase_if(entries, [](const Entry& entry) { return !entry.item.spec; });
  find_ties(entries);
  checkpoint.catalog = Catalog(std::move(entries));
  checkpoint.is_dequantized = true;
  return checkpoint;
}

void change_with_scales(Checkpoint& checkpoint, const std::function<void(Checkpoint&)>& change) {
  const std::vector<QuantizedWeight> weights = quantized_weights(checkpoint);
  if (weights.empty()) return change(checkpoint);
  Checkpoint changed = checkpoint;
  const auto problem = capture_error([&] { change(changed); });
  if (problem && (problem->is_inconclusive() || !can_dequantize(weights))) throw Error(*problem);
  const QuantizedWeight* parted = problem ? weights.data() : first_parted(weights, changed);
  if (parted != nullptr && can_dequantize(weights)) {
    changed = dequantized(checkpoint);
    change(changed);
  } else if (parted != nullptr && !changed.allowed.contains(Risk::kUnscaledCast)) {
    changed.notes.push_back(
        {.text = fmt::format("{} is quantized, and would be moved, renamed or chosen without "
                             "scales such as {}",
                             quote(parted->codes->name), quote(parted->scales[0]->name)),
         .is_gap = true,
         .risk = Risk::kUnscaledCast});
  }
  checkpoint = std::move(changed);
}

}  // namespace shardkeep
