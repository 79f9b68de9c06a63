#include "encoding/pickle/writer.h"

#include <bit>

#include "base/error.h"
#include "base/text.h"
#include "encoding/pickle/big_integer.h"

namespace shardkeep::pickle {

void Writer::number(uint64_t value, size_t size) {
  bytes_.append(reinterpret_cast<const char*>(&value), size);
}

void Writer::integer(int64_t value) {
  const bool fits = value == static_cast<int32_t>(value);
  op(fits ? Op::kInt4 : Op::kLong1);
  if (!fits) number(8, 1);
  number(static_cast<uint64_t>(value), fits ? 4 : 8);
}

void Writer::big_integer(std::string_view hex) {
  const std::string data = twos_complement_of(hex);
  op(data.size() <= UINT8_MAX ? Op::kLong1 : Op::kLong4);
  number(data.size(), data.size() <= UINT8_MAX ? 1 : 4);
  bytes_ += data;
}

void Writer::real(double value) {
  op(Op::kFloat);
  number(__builtin_bswap64(std::bit_cast<uint64_t>(value)), 8);
}

void Writer::string(std::string_view text) {
  if (text.size() > INT32_MAX) {
    fail(Fault::kInvalid, "a value of {} is too large for a pickle",
         format_bytes(std::ssize(text)));
  }
  op(Op::kString4);
  number(text.size(), 4);
  bytes_ += text;
}

// Protocol 2 has no bytes, and spells them as Latin-1 text that is to be encoded.
void Writer::bytes(std::string_view data) {
  if (protocol_ > 2) {
    begin_bytes(std::ssize(data), 0, 1);
    bytes_ += data;
    return;
  }
  std::string text;
  for (const char c : data) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte >= 0x80) text += static_cast<char>(0xC0U | (byte >> 6U));
    text += byte >= 0x80 ? static_cast<char>(0x80U | (byte & 0x3FU)) : c;
  }
  call("_codecs", "encode", [&] {
    string(text);
    string("latin1");
  });
}

void Writer::begin_bytes(int64_t size, int64_t offset, int64_t alignment) {
  // This opcode changes nothing that is used.
  while ((offset + std::ssize(bytes_) + 9) % alignment != 0) op(Op::kMemoize);
  op(Op::kBytes8);
  number(static_cast<uint64_t>(size), 8);
}

void Writer::global(std::string_view module, std::string_view name) {
  if (protocol_ > 2 && module == "__builtin__") module = "builtins";
  op(Op::kGlobal);
  bytes_ += fmt::format("{}\n{}\n", module, name);
}

void Writer::marked(const Contents& contents, Op code) {
  op(Op::kMark);
  contents();
  op(code);
}

void Writer::numbers(const Dims& dims) {
  tuple([&] {
    for (const int64_t size : dims) integer(size);
  });
}

void Writer::build(const Contents& state) {
  tuple(state);
  op(Op::kBuild);
}

void Writer::tuple(const Contents& contents) { marked(contents, Op::kTuple); }

void Writer::list(const Contents& contents) {
  op(Op::kEmptyList);
  marked(contents, Op::kAppends);
}

void Writer::dict(const Contents& contents) {
  op(Op::kEmptyDict);
  marked(contents, Op::kSetItems);
}

void Writer::call(std::string_view module, std::string_view name, const Contents& arguments) {
  global(module, name);
  tuple(arguments);
  op(Op::kReduce);
}

void Writer::instance(std::string_view module, std::string_view name, const Contents& state) {
  global(module, name);
  op(Op::kEmptyTuple);
  op(Op::kNew);
  state();
  op(Op::kBuild);
}

void Writer::persistent(const Contents& id) {
  tuple(id);
  op(Op::kPersistent);
}

std::string Writer::finish() && {
  stop();
  return std::move(bytes_);
}

}  // namespace shardkeep::pickle
