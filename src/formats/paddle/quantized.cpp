#include "formats/paddle/quantized.h"

#include <cstring>

#include "engine/derived.h"
#include "engine/read.h"
#include "formats/paddle/tensors.h"
#include "tensor/items.h"

namespace shardkeep::paddle {
namespace {

constexpr std::string_view kFirstMoment = "moment1_0";
constexpr std::string_view kSecondMoment = "moment2_0";
constexpr std::string_view kLeastSuffix = "@min_scales";

// The first moment is stored in proportion to `most`. The second, v, is stored as 1/(sqrt(v)+1e-8),
// between `least` and `most`.
struct Quantized {
  std::string name;
  Item codes;
  Item most;
  std::optional<Item> least;
  bool packed = false;  // Each byte has the first moment in its high half, and the second below.

  float first(int8_t code, float scale) const {
    // NOLINTNEXTLINE(hicpp-signed-bitwise): the shift extends the sign.
    if (packed) return static_cast<float>(code >> 4) * scale / 7;
    return static_cast<float>(code / 127.0 * scale);
  }

  float second(uint8_t code, float low, float high) const {
    const float ratio = packed ? (static_cast<float>(code & 15U) / 15 * (high - low)) + low
                               : static_cast<float>((code / 255.0 * (high - low)) + low);
    const float root = (1 / ratio) - 1e-8F;
    return root * root;
  }

  // One scale serves all, or a column, or a column in a group of rows.
  void check() const {
    const Dims& shape = codes.spec->shape;
    const Dims& scales = most.spec->shape;
    const bool fits = packed ? shape.size() == 2 && scales.size() == 2 && scales[1] == shape[1] &&
                                   scales[0] > 0 && shape[0] % scales[0] == 0
                             : volume(scales) == 1 || (!shape.empty() && scales.size() == 1 &&
                                                       scales[0] == shape[shape.size() - 1]);
    if (!fits || size_of(codes.spec->dtype) != 1 || !is_float(most.spec->dtype) ||
        (least && !same_kind_dtype_shape(*least->spec, *most.spec)))
      fail(Fault::kDamaged, "the scales of {} do not suit it", quote(name));
  }
};

template <typename Number>
std::vector<Number> flat(const Sources& sources, const std::string& name, const Item& item,
                         int64_t begin, int64_t end, DType dtype) {
  std::vector<Number> numbers(static_cast<size_t>(end - begin));
  read_region(sources, name, item, {Box::whole(item.spec->shape), begin, end}, dtype,
              reinterpret_cast<std::byte*>(numbers.data()));
  return numbers;
}

void compute_moment(const Quantized& moment, const Sources& sources, const Region& region,
                    std::span<std::byte> out) {
  const auto& [box, begin, end] = region;
  const Dims& scales = moment.most.spec->shape;
  const int64_t columns = scales.empty() ? 1 : scales[scales.size() - 1];
  const int64_t group = volume(moment.codes.spec->shape) / (volume(scales) / columns);
  const int64_t first = begin / group * columns;
  const int64_t last = ceil_div(end, group) * columns;
  const auto codes =
      flat<uint8_t>(sources, moment.name, moment.codes, begin, end, moment.codes.spec->dtype);
  const auto most = flat<float>(sources, moment.name, moment.most, first, last, DType::kFloat32);
  const auto least =
      moment.least ? flat<float>(sources, moment.name, *moment.least, first, last, DType::kFloat32)
                   : std::vector<float>();
  std::vector<float> values(codes.size());
  for (int64_t at = begin; at < end;) {
    auto scale = static_cast<size_t>((at / group * columns) + (at % columns) - first);
    const int64_t stop = columns == 1 ? std::min(end, round_up(at + 1, group))
                                      : std::min(end, round_up(at + 1, columns));
    for (; at < stop; ++at, scale += columns > 1 ? 1 : 0) {
      const auto i = static_cast<size_t>(at - begin);
      values[i] = least.empty() ? moment.first(static_cast<int8_t>(codes[i]), most[scale])
                                : moment.second(codes[i], least[scale], most[scale]);
    }
  }
  std::memcpy(out.data(), values.data(), out.size());
}

Item moment_item(CheckpointBuilder& builder, const Quantized& moment) {
  moment.check();
  return Deriver(builder.checkpoint().sources)
      .computed(tensor_spec(DType::kFloat32, moment.codes.spec->shape),
                std::bind_front(compute_moment, moment));
}

}  // namespace

void dequantize(CheckpointBuilder& builder, tree::Node& file) {
  const std::string mark = fmt::format("/{}{}", kSecondMoment, kLeastSuffix);
  if (std::ranges::none_of(file.members, [&](const auto& m) { return m.key.text.ends_with(mark); }))
    return;
  const Tensors stored(file);
  const auto need = [&](const std::string& key) {
    const Item* found = stored.find(key);
    if (found == nullptr)
      fail(Fault::kDamaged, "it has quantized moments, but lacks {}", quote(key));
    return *found;
  };
  Tensors plain;
  for (const auto& [key, least] : stored.all()) {
    if (!key.ends_with(mark)) continue;
    const std::string second = key.substr(0, key.size() - kLeastSuffix.size());
    const std::string first = key.substr(0, key.size() - mark.size() + 1) += kFirstMoment;
    const Item codes = need(second);
    const bool packed = codes.spec->dtype == DType::kInt8;
    plain.add(first, moment_item(builder, {first, packed ? codes : need(first),
                                           need(first + "@scales"), std::nullopt, packed}));
    plain.add(second,
              moment_item(builder, {second, codes, need(second + "@max_scales"), least, packed}));
  }
  for (const auto& [key, item] : stored.all()) {
    if (key.find('@', key.rfind('/')) == std::string::npos) plain.add(key, item);
  }
  file = plain.node();
  const std::string notice =
      "Adam's moments were stored quantized, so they are only near those of the run";
  if (std::ranges::count(builder.checkpoint().notes, notice, &Note::text) == 0)
    builder.note("optimizer", notice);
}

}  // namespace shardkeep::paddle
