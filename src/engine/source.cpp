#include "engine/source.h"

#include <cstring>

#include "base/error.h"
#include "base/text.h"

namespace shardkeep {
namespace {

class InMemoryFile : public ReadFile {
 public:
  explicit InMemoryFile(std::shared_ptr<const std::string> bytes) : bytes_(std::move(bytes)) {}
  int64_t size() const override { return std::ssize(*bytes_); }
  void read(int64_t offset, std::span<std::byte> out) const override {
    if (offset + std::ssize(out) > size())
      fail(Fault::kDamaged, "a read is past the end of a tensor");
    std::memcpy(out.data(), bytes_->data() + offset, out.size());
  }

 private:
  std::shared_ptr<const std::string> bytes_;
};

}  // namespace

bool Sources::is_remote() const {
  const auto first = std::ranges::find_if(files, &Source::is_file);
  return first != files.end() && store->is_remote(first->path);
}

std::unique_ptr<ReadFile> file_in_memory(std::shared_ptr<const std::string> bytes) {
  return std::make_unique<InMemoryFile>(std::move(bytes));
}

std::unique_ptr<ReadFile> open_source(Files& store, const Source& source) {
  std::unique_ptr<ReadFile> file;
  try {
    file = store.open(source.path);
  } catch (const Error& error) {
    if (error.fault() != Fault::kNotFound) throw;
    fail(Fault::kDamaged, "{} ({}) is missing", quote(source.path), source.role);
  }
  if (file->size() != source.size) {
    fail(Fault::kDamaged, "{} ({}) {}: it has {} bytes, and should have {}", quote(source.path),
         source.role, file->size() < source.size ? "is cut off" : "is too long", file->size(),
         source.size);
  }
  return file;
}

}  // namespace shardkeep
