// The image of a file that is to be written: a header, then boxes of tensors with no gap between.
// It is filled from live memory (a save) or from another checkpoint (a conversion).
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "engine/source.h"
#include "tensor/catalog.h"

namespace shardkeep {

struct ImageBox {
  uint32_t id = 0;  // Which tensor: its meaning is up to whoever fills the image.
  Box box;
  DType dtype = DType::kUInt8;
  int64_t offset = 0;  // From the end of the header; a multiple of the item size.

  int64_t bytes() const { return box.volume() * size_of(dtype); }
};

struct Image {
  std::string header;           // Its size is a multiple of every item size.
  std::vector<ImageBox> boxes;  // By offset.

  int64_t size() const {
    return std::ssize(header) + (boxes.empty() ? 0 : boxes.back().offset + boxes.back().bytes());
  }
};

// Writes the image's bytes from `offset`, a multiple of kBlockSize, to `out`. Thread-safe.
using Fill = std::function<void(int64_t offset, std::span<std::byte> out)>;

// A digest of everything in the image but the values of its tensors.
uint64_t digest_of(const Image& image, const std::vector<Listed>& items);

// Fills an image from a stored checkpoint, verifying and casting. `items` are by `ImageBox::id`.
// All three must outlive the result.
Fill stored_fill(const Image& image, const Sources& sources, const std::vector<Listed>& items);

}  // namespace shardkeep
