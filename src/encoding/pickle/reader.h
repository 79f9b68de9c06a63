// Reads a pickle of protocol 1 to 5, and executes nothing.
#pragma once

#include <deque>

#include "encoding/pickle/object.h"
#include "store/store.h"

namespace shardkeep::pickle {

class Document {
 public:
  // Reads the pickle that starts at `begin` and stops by `end`. Errors do not name the file.
  Document(std::shared_ptr<const ReadFile> file, int64_t begin, int64_t end);
  Document(Document&&) noexcept = default;
  Document(const Document&) = delete;

  const Object& root() const { return *root_; }
  int64_t size() const { return end_ - begin_; }
  // The offset just past its last opcode.
  int64_t end() const { return end_; }
  const std::vector<const Object*>& persistent_ids() const { return persistent_ids_; }
  // The content of a string or of bytes, of any size.
  std::string payload(const Object& object) const;
  // Closes the file, after which large strings can no longer be read.
  void close() { file_ = nullptr; }

 private:
  friend class Machine;

  std::shared_ptr<const ReadFile> file_;
  std::deque<Object> objects_;
  std::deque<std::string> texts_;
  std::vector<const Object*> persistent_ids_;
  const Object* root_ = nullptr;
  int64_t begin_;
  int64_t end_ = 0;
};

}  // namespace shardkeep::pickle
