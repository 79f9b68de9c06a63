// Writes a pickle. Under protocol 2 it has only the opcodes that torch.load takes under
// weights_only.
#pragma once

#include <functional>
#include <string>
#include <utility>

#include "encoding/pickle/opcodes.h"
#include "tensor/dims.h"

namespace shardkeep::pickle {

// Each call writes one object. Those that take `contents` write what it writes inside theirs.
class Writer {
 public:
  using Contents = std::function<void()>;

  explicit Writer(char protocol = 2)
      : protocol_(protocol), bytes_{static_cast<char>(Op::kProtocol), protocol} {}

  void none() { op(Op::kNone); }
  void boolean(bool value) { op(value ? Op::kTrue : Op::kFalse); }
  void integer(int64_t value);
  // From "0x1f" or "-0x1f".
  void big_integer(std::string_view hex);
  void real(double value);
  void string(std::string_view text);
  void bytes(std::string_view data);
  void global(std::string_view module, std::string_view name);

  void numbers(const Dims& dims);  // As a tuple.
  void tuple(const Contents& contents);
  void list(const Contents& contents);
  // Keys and values in turn.
  void dict(const Contents& contents);
  void call(std::string_view module, std::string_view name, const Contents& arguments);
  // An object of a class, whose one `state` is set on it.
  void instance(std::string_view module, std::string_view name, const Contents& state);
  void persistent(const Contents& id);

  // Sets a tuple as the state of the object before it.
  void build(const Contents& state);
  void stop() { op(Op::kStop); }

  std::string finish() &&;

  // For protocol 4: bytes whose content the caller puts after what `take` gives. If that goes at
  // `offset` of the file, the content starts at a multiple of `alignment`.
  void begin_bytes(int64_t size, int64_t offset, int64_t alignment);
  // What has been written since it was last called.
  std::string take() { return std::exchange(bytes_, {}); }

 private:
  void op(Op code) { bytes_ += static_cast<char>(code); }
  void number(uint64_t value, size_t size);
  void marked(const Contents& contents, Op code);

  char protocol_;
  std::string bytes_;
};

}  // namespace shardkeep::pickle
