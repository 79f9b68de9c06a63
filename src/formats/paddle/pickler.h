// Writes what paddle.load reads.
#pragma once

#include "encoding/pickle/writer.h"
#include "export/atomic_output.h"
#include "formats/tree/node.h"

namespace shardkeep::paddle {

// Whether Paddle has it, and numpy can hold it.
bool has_type(DType dtype);

// The dtype that stands for `dtype` in Paddle's files.
inline DType tag_of(DType dtype) { return dtype == DType::kBFloat16 ? DType::kUInt16 : dtype; }

// A pickle whose tensors are numpy arrays. Their bytes are read only when the file is written.
class Pickler {
 public:
  explicit Pickler(std::shared_ptr<Sources> sources) : sources_(std::move(sources)) {}

  pickle::Writer& out() { return out_; }
  void array(const std::string& name, const Item& item, DType dtype);
  Output finish(std::string name) &&;

 private:
  void add(const std::string& name, const Item& item, DType dtype);
  void flush();

  std::shared_ptr<Sources> sources_;
  pickle::Writer out_{4};
  Image image_;
  uint64_t digest_ = 0;  // Of the opcodes.
  std::vector<Listed> items_;
};

Output pickle_file(std::string name, const tree::Node& node, std::shared_ptr<Sources> sources);

}  // namespace shardkeep::paddle
