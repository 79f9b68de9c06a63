#include "engine/upload.h"

namespace shardkeep {

Uploader::Uploader(const Sources& sources, Device& device, const IoOptions& io, int64_t bytes)
    : sources_(sources),
      device_(device),
      io_(io),
      capacity_(round_up(std::min(io.max_memory / 4, bytes + 1), kBlockSize)),
      buffers_{Buffer(device), Buffer(device)} {
  io_.max_memory /= 2;
}

void Uploader::add(std::string_view name, const Item& item, const Box& box, const Destination& to) {
  const int64_t size = size_of(to.dtype);
  const auto most_copies = static_cast<size_t>(io_.max_memory) / 8 / sizeof(Copy);
  for (int64_t done = 0; done < box.volume();) {
    used_ = round_up(used_, size);
    if (used_ == capacity_ || copies_.size() >= most_copies) send();
    Buffer& buffer = buffers_.at(current_);
    if (!buffer.memory) buffer.memory = device_.allocate(capacity_);
    const int64_t count = std::min(box.volume() - done, (capacity_ - used_) / size);
    for_each_box({box, done, done + count}, [&](const Box& part) {
      std::byte* const host = buffer.memory.get() + used_;
      plan_copies(name, item, part, Destination::dense(host, part.shape, to.dtype), copies_);
      std::byte* const first = to.data + offset_of(part.offset, box.offset, to.strides);
      buffer.transfer.add({first, part.shape, to.strides, size}, host);
      used_ += part.volume() * size;
    });
    done += count;
  }
}

void Uploader::send() {
  run_copies(sources_, copies_, io_);
  copies_.clear();
  buffers_.at(current_).transfer.start();
  current_ = 1 - current_;
  used_ = 0;
  buffers_.at(current_).transfer.finish();
}

void Uploader::finish() {
  if (used_ > 0) send();
  for (Buffer& buffer : buffers_) buffer.transfer.finish();
}

}  // namespace shardkeep
