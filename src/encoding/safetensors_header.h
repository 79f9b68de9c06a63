// Reads and writes the header of a safetensors file.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "store/store.h"
#include "tensor/dims.h"
#include "tensor/dtype.h"

namespace shardkeep::safetensors {

// The key that no tensor may have.
constexpr std::string_view kMetadataKey = "__metadata__";

// The metadata key that marks a file as Shardkeep's, and its two values.
constexpr const char* kRoleKey = "shardkeep";
constexpr const char* kExportRole = "export";
constexpr const char* kPiecesRole = "pieces";

using Metadata = std::map<std::string, std::string>;

// Lays tensors end to end, in the order in which they are added.
class HeaderWriter {
 public:
  explicit HeaderWriter(const Metadata& metadata);
  // Returns the tensor's offset. complex128 is written as float64 with a last dimension of 2.
  // `type` is that of the tensor's Spec.
  int64_t add(std::string_view key, DType dtype, const Dims& shape, std::string_view type = "");
  // Returns the header's length and text, padded with spaces to a multiple of kIoAlignment.
  std::string finish() const;

 private:
  std::string text_;
  int64_t offset_ = 0;
};

struct Header {
  struct Tensor {
    std::string key;
    DType dtype;
    Dims shape;      // For a packed dtype, the last size counts bytes.
    int64_t offset;  // From the start of the file.
    // For its Spec. Packed rows that end inside a byte become one row, and this keeps their shape.
    std::string type;
  };
  std::vector<Tensor> tensors;  // By offset.
  Metadata metadata;
};

// Returns nothing if the file does not start as safetensors does. Fails if the header is broken, or
// if the tensors do not fill the rest of the file exactly.
std::optional<Header> read_header(const ReadFile& file, const std::string& path);

}  // namespace shardkeep::safetensors
