// Reads what torch.save writes, in the zip or the legacy form: a pickle and its storages.
#pragma once

#include <unordered_map>

#include "catalog/builder.h"
#include "encoding/pickle/reader.h"

namespace shardkeep::torch {

// A tensor in a file. Offsets and strides are in bytes.
struct View {
  DType dtype = DType::kUInt8;
  Dims shape;
  Dims strides;
  uint32_t source = 0;
  int64_t offset = 0;
  CrcRange storage;  // Its CRC is 0 where the archive has none.

  // Its values are those in the file, with these signs changed.
  bool is_negated = false;
  bool is_conjugated = false;

  // The tensor as it is in the file, with no sign changed.
  Item item(Scope scope = Scope::kShared) const;
};

// Errors do not name the file.
class Archive {
 public:
  // Whether the file starts as either form does.
  static bool is_one(const ReadFile& file);

  // Opens the archive from `begin` to `end` of `file`, which is `part`. Adds its members to the
  // part's CRC ranges, and checks the CRC of the pickle.
  Archive(const SourceFile& part, const std::shared_ptr<const ReadFile>& file, int64_t begin,
          int64_t end);
  // Opens a bare pickle, such as Paddle writes, whose only tensors are numpy's.
  Archive(const SourceFile& part, const std::shared_ptr<const ReadFile>& file);
  // Opens a whole file. Unlike the others, its errors name the file.
  static Archive open(const SourceFile& part);

  const std::string& path() const { return path_; }
  uint32_t source() const { return source_; }
  const pickle::Document& document() const { return *document_; }
  const pickle::Object& root() const { return document_->root(); }
  // A member of the zip archive, by its name in the top folder.
  std::optional<std::string> member(const std::string& name) const;
  // Equal for two archives with the same content; 0 if it has no CRCs.
  uint64_t fingerprint() const { return fingerprint_; }

  // Returns nothing unless `object` is a dense tensor, a wrapper that has the values of one, or a
  // storage, of a known dtype. Fails if it is one, but does not lie in its storage.
  std::optional<View> view(const pickle::Object& object) const;
  // The same, but also for a negative or a conjugate view.
  std::optional<View> signed_view(const pickle::Object& object) const;

  // Closes the file. Large strings and members can no longer be read.
  void close();

 private:
  void read_zip(const SourceFile& part, int64_t begin, int64_t end);
  void read_legacy(int64_t begin, int64_t end);
  void check(const CrcRange& crc_range, std::string_view name) const;
  std::optional<View> dense_view(const pickle::Object& object) const;
  std::optional<View> storage(const pickle::Object& object) const;

  std::string path_;
  uint32_t source_;
  std::shared_ptr<const ReadFile> file_;
  std::unique_ptr<pickle::Document> document_;
  std::unordered_map<std::string, CrcRange> members_;
  uint64_t fingerprint_ = 0;
};

// Opens the parts on several threads, and calls `use` with each on one of these.
void for_each_archive(const std::vector<SourceFile>& parts,
                      const std::function<void(size_t index, Archive archive)>& use);

// "torch.float32" and so on.
std::optional<DType> dtype_of(const pickle::Object& global);

// "FloatStorage" and so on; empty for the dtypes that came after typed storages.
std::string_view storage_class(DType dtype);

Dims dims_of(const pickle::Object& sequence);

}  // namespace shardkeep::torch
