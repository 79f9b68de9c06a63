#include "formats/paddle/pickler.h"

#include "engine/derived.h"
#include "formats/torch/pickler.h"
#include "kernels/checksum.h"
#include "tensor/items.h"

namespace shardkeep::paddle {

bool has_type(DType dtype) {
  const bool is_unsigned = name_of(dtype).starts_with("uint") && size_of(dtype) > 1;
  return !is_unsigned && !(is_float(dtype) && size_of(dtype) == 1) && dtype != DType::kComplex128;
}

void Pickler::add(const std::string& name, const Item& item, DType dtype) {
  image_.boxes.push_back(
      {static_cast<uint32_t>(items_.size()), Box::whole(item.spec->shape), dtype, image_.size()});
  items_.push_back({name, item, nullptr});
}

// The opcodes between two arrays are a tensor of bytes in the image.
void Pickler::flush() {
  std::string bytes = out_.take();
  digest_ = mix(digest_, checksum(bytes));
  const Spec spec = tensor_spec(DType::kUInt8, {std::ssize(bytes)});
  add("a pickle", Deriver(*sources_).constant(spec, std::move(bytes)), spec.dtype);
}

void Pickler::array(const std::string& name, const Item& item, DType dtype) {
  if (is_packed(dtype))
    fail(Fault::kInvalid, "{} is of {}, which Paddle lacks", quote(name), name_of(dtype));
  const std::string_view kind = name_of(tag_of(dtype));
  out_.call("numpy.core.multiarray", "_reconstruct", [&] {
    out_.global("numpy", "ndarray");
    out_.numbers({0});
    out_.bytes("b");
  });
  out_.build([&] {
    out_.integer(1);
    out_.numbers(item.spec->shape);
    out_.call("numpy", "dtype", [&] {
      out_.string(fmt::format("{}{}", kind[0], size_of(dtype)));
      out_.boolean(false);
      out_.boolean(true);
    });
    out_.build([&] {
      out_.integer(3);
      out_.string(size_of(dtype) == 1 ? "|" : "<");
      for (int i = 0; i < 3; ++i) out_.none();
      for (const int number : {-1, -1, 0}) out_.integer(number);
    });
    out_.boolean(false);
    out_.begin_bytes(volume(item.spec->shape) * size_of(dtype), image_.size(), size_of(dtype));
    flush();
    add(name, item, dtype);
  });
}

Output Pickler::finish(std::string name) && {
  out_.stop();
  flush();
  Output file =
      stored_file(std::move(name), std::move(image_), std::move(sources_), std::move(items_));
  file.digest = mix(file.digest, digest_);
  return file;
}

Output pickle_file(std::string name, const tree::Node& node, std::shared_ptr<Sources> sources) {
  Pickler pickler(std::move(sources));
  torch::write_node(pickler.out(), node, [&](const tree::Node& tensor) {
    pickler.array(tensor.text, tensor.item, tensor.item.spec->dtype);
  });
  return std::move(pickler).finish(std::move(name));
}

}  // namespace shardkeep::paddle
