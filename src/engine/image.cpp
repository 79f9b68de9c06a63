#include "engine/image.h"

#include <cstring>

#include "base/wire.h"
#include "engine/read.h"
#include "kernels/checksum.h"

namespace shardkeep {

uint64_t digest_of(const Image& image, const std::vector<Listed>& items) {
  WireWriter out;
  for (const ImageBox& box : image.boxes) {
    out.put_text(items[box.id].name);
    out.put_list(box.box.offset);
    out.put_list(box.box.shape);
    out.put(static_cast<int>(box.dtype));
    out.put(box.offset);
  }
  return mix(checksum(image.header), checksum(out.take()));
}

Fill stored_fill(const Image& image, const Sources& sources, const std::vector<Listed>& items) {
  return [&](int64_t offset, std::span<std::byte> out) {
    const int64_t header = std::ssize(image.header);
    if (offset < header) {
      std::memcpy(out.data(), image.header.data() + offset,
                  std::min(out.size(), static_cast<size_t>(header - offset)));
    }
    const int64_t begin = offset - header;
    const int64_t end = begin + std::ssize(out);
    std::vector<Copy> copies;
    auto box = std::ranges::upper_bound(image.boxes, begin, {},
                                        [](const ImageBox& b) { return b.offset + b.bytes(); });
    for (; box != image.boxes.end() && box->offset < end; ++box) {
      const int64_t item = size_of(box->dtype);
      const Region region{box->box, std::max<int64_t>(begin - box->offset, 0) / item,
                          std::min(end - box->offset, box->bytes()) / item};
      std::byte* to = out.data() + (box->offset + (region.begin * item) - begin);
      const Listed& listed = items[box->id];
      for_each_box(region, [&](const Box& part) {
        plan_copies(listed.name, listed.item, part, Destination::dense(to, part.shape, box->dtype),
                    copies);
        to += part.volume() * item;
      });
    }
    const bool needs_room = std::ranges::any_of(copies, &Copy::transposes);
    run_copies(sources, copies, IoOptions::serial(needs_room ? 2 * std::ssize(out) : 0));
  };
}

}  // namespace shardkeep
