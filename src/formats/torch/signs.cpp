#include "formats/torch/signs.h"

#include <cstring>

#include "engine/derived.h"
#include "engine/read.h"

namespace shardkeep::torch {
namespace {

bool has_two_parts(DType dtype) {
  return dtype == DType::kComplex64 || dtype == DType::kComplex128;
}

class SignedFile : public ReadFile {
 public:
  SignedFile(const Sources& sources, View view)
      : sources_(sources), view_(std::move(view)), stored_(view_.item()) {}

  int64_t size() const override { return stored_.spec->bytes(); }

  void read(int64_t offset, std::span<std::byte> out) const override {
    const int64_t item = size_of(view_.dtype);
    const Region region{Box::whole(view_.shape), offset / item,
                        ceil_div(offset + std::ssize(out), item)};
    std::vector<std::byte> bytes(static_cast<size_t>(region.size() * item));
    read_region(sources_, "a view", stored_, region, view_.dtype, bytes.data());
    const size_t parts = has_two_parts(view_.dtype) ? 2 : 1;
    const size_t width = static_cast<size_t>(item) / parts;
    for (size_t number = 0; number < bytes.size() / width; ++number) {
      const bool is_imaginary = number % parts == 1;
      if (view_.is_negated != (is_imaginary && view_.is_conjugated))
        bytes[((number + 1) * width) - 1] ^= std::byte{0x80};
    }
    std::memcpy(out.data(), bytes.data() + (offset % item), out.size());
  }

 private:
  const Sources& sources_;
  View view_;
  Item stored_;
};

}  // namespace

std::optional<Item> with_signs_applied(const View& view, Sources& sources) {
  if ((!view.is_negated && !view.is_conjugated) || volume(view.shape) == 0) return view.item();
  if (!has_two_parts(view.dtype) && (!is_float(view.dtype) || size_of(view.dtype) == 1))
    return std::nullopt;
  return Deriver(sources).computed(*view.item().spec, [view](const Sources& all) {
    return std::make_unique<SignedFile>(all, view);
  });
}

}  // namespace shardkeep::torch
