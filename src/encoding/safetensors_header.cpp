#include "encoding/safetensors_header.h"

#include <fmt/ranges.h>

#include <bit>
#include <cstring>
#include <ranges>

#include "base/json.h"
#include "base/numbers.h"

namespace shardkeep::safetensors {
namespace {

static_assert(std::endian::native == std::endian::little, "files are written as memory lies");

constexpr int64_t kLengthSize = 8;
constexpr int64_t kLargestHeader = 100'000'000;

constexpr std::string_view kRaggedType = "packed ";

// A header counts the numbers of a packed dtype, and a catalog counts their bytes.
void count_bytes(Header::Tensor& tensor) {
  const int bits = info(tensor.dtype).packed_bits;
  const int64_t all = checked_mul(volume(tensor.shape), bits);
  if (all % 8 != 0) fail(Fault::kDamaged, "{} does not fill whole bytes", quote(tensor.key));
  if (const int64_t row = checked_mul(tensor.shape.back(), bits); row % 8 == 0) {
    tensor.shape.back() = row / 8;
    return;
  }
  tensor.type = fmt::format("{}{}", kRaggedType, fmt::join(tensor.shape, " "));
  tensor.shape = {all / 8};
}

// The way back. Nothing if the bytes are no whole rows of numbers, as a rank's piece may not be.
std::optional<Dims> count_numbers(DType dtype, Dims shape, std::string_view type) {
  const int bits = info(dtype).packed_bits;
  if (shape.empty() || shape.back() * 8 % bits != 0) return std::nullopt;
  shape.back() = shape.back() * 8 / bits;
  if (!type.starts_with(kRaggedType)) return shape;
  Dims ragged;
  for (const auto word : std::views::split(type.substr(kRaggedType.size()), ' '))
    ragged.push_back(parse_digits({word.begin(), word.end()}).value_or(0));
  check_shape(ragged);
  return volume(ragged) == volume(shape) ? ragged : shape;
}

Header::Tensor parse_tensor(const std::string& key, const Json& json, int64_t data_start) {
  Header::Tensor tensor{key, parse_dtype(json.at("dtype").get<std::string>()), {}, 0};
  for (const Json& size : json.at("shape")) tensor.shape.push_back(json_int(size));
  check_shape(tensor.shape);
  if (is_packed(tensor.dtype)) count_bytes(tensor);
  const int64_t begin = json_int(json.at("data_offsets").at(0));
  const int64_t end = json_int(json.at("data_offsets").at(1));
  if (end - begin != volume(tensor.shape) * size_of(tensor.dtype)) {
    fail(Fault::kDamaged, "{} has {} bytes, which does not suit its shape {}", quote(key),
         end - begin, to_string(tensor.shape));
  }
  tensor.offset = checked_add(data_start, begin);
  return tensor;
}

void check_extent(const Header& header, int64_t data_start, int64_t file_size) {
  int64_t end = data_start;
  for (const Header::Tensor& tensor : header.tensors) {
    if (tensor.offset != end) {
      fail(Fault::kDamaged, "{} does not start where the tensor before it ends", quote(tensor.key));
    }
    end = checked_add(end, volume(tensor.shape) * size_of(tensor.dtype));
  }
  if (end != file_size) {
    fail(Fault::kDamaged, "it {}: it has {} bytes, and should have {}",
         end > file_size ? "is cut off" : "is too long", file_size, end);
  }
}

}  // namespace

HeaderWriter::HeaderWriter(const Metadata& metadata)
    : text_(fmt::format("{{\"{}\":{}", kMetadataKey, Json(metadata).dump())) {}

int64_t HeaderWriter::add(std::string_view key, DType dtype, const Dims& shape,
                          std::string_view type) {
  DType written = dtype;
  Dims sizes = shape;
  if (dtype == DType::kComplex128) {
    written = DType::kFloat64;
    sizes.push_back(2);
  } else if (is_packed(dtype)) {
    const auto numbers = count_numbers(dtype, shape, type);
    sizes = numbers.value_or(shape);
    if (!numbers) written = DType::kUInt8;
  }
  const int64_t begin = offset_;
  offset_ += volume(shape) * size_of(dtype);
  text_ +=
      fmt::format(R"(,{}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", json_string(key),
                  info(written).safetensors, fmt::join(sizes, ","), begin, offset_);
  return begin;
}

std::string HeaderWriter::finish() const {
  const int64_t length = round_up(kLengthSize + std::ssize(text_) + 1, kIoAlignment) - kLengthSize;
  if (length > kLargestHeader) {
    fail(Fault::kInvalid, "the header would take {}, and safetensors allows only 100 MB",
         format_bytes(length));
  }
  std::string header(kLengthSize, '\0');
  std::memcpy(header.data(), &length, kLengthSize);
  header += text_ + "}";
  header.resize(static_cast<size_t>(kLengthSize + length), ' ');
  return header;
}

std::optional<Header> read_header(const ReadFile& file, const std::string& path) {
  if (file.size() <= kLengthSize) return std::nullopt;
  const std::string start = read_text(file, 0, kLengthSize + 1);
  int64_t length = 0;
  std::memcpy(&length, start.data(), kLengthSize);
  if (start.back() != '{' || length < 2) return std::nullopt;
  if (length > kLargestHeader) {
    if (length > file.size() && !path.ends_with(".safetensors")) return std::nullopt;
    fail(Fault::kDamaged, "{} has a header of {} bytes, and the limit of safetensors is 100 MB",
         quote(path), length);
  }
  const int64_t data_start = kLengthSize + length;
  if (data_start > file.size()) fail(Fault::kDamaged, "{} is cut off in its header", quote(path));
  const std::string text = read_text(file, kLengthSize, length);
  return interpreting(path, [&] {
    Header header;
    const Json json = parse_json(text);
    for (const auto& [key, value] : json.items()) {
      if (key != kMetadataKey) {
        header.tensors.push_back(parse_tensor(key, value, data_start));
      } else if (!value.is_null()) {
        header.metadata = value.get<Metadata>();
      }
    }
    std::ranges::stable_sort(header.tensors, {}, [](const Header::Tensor& tensor) {
      return std::pair(tensor.offset, volume(tensor.shape));
    });
    check_extent(header, data_start, file.size());
    return header;
  });
}

}  // namespace shardkeep::safetensors
