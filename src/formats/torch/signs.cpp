#include "formats/torch/signs.h"

#include "engine/derived.h"
#include "engine/read.h"

namespace shardkeep::torch {
std::optional<Item> with_signs_applied(const View& view, Sources& sources) {
  if ((!view.is_negated && !view.is_conjugated) || volume(view.shape) == 0) return view.item();
  if (!is_complex(view.dtype) && (!is_float(view.dtype) || size_of(view.dtype) == 1))
    return std::nullopt;
  const Item stored = view.item();
  const auto flip = [=](const Sources& all, const Region& region, std::span<std::byte> out) {
    read_region(all, "a view", stored, region, view.dtype, out.data());
    const size_t parts = is_complex(view.dtype) ? 2 : 1;
    const size_t width = static_cast<size_t>(size_of(view.dtype)) / parts;
    for (size_t number = 0; number < out.size() / width; ++number) {
      const bool is_imaginary = number % parts == 1;
      if (view.is_negated != (is_imaginary && view.is_conjugated))
        out[((number + 1) * width) - 1] ^= std::byte{0x80};
    }
  };
  return Deriver(sources).computed(*stored.spec, flip);
}

}  // namespace shardkeep::torch
