#include "encoding/pickle/reader.h"

#include <array>
#include <cstring>

#include "base/text.h"
#include "catalog/limits.h"
#include "encoding/pickle/big_integer.h"
#include "encoding/pickle/input.h"
#include "encoding/pickle/opcodes.h"

namespace shardkeep::pickle {

// The stack machine, which builds records where Python's would call.
class Machine {
 public:
  Machine(Document& document, int64_t begin, int64_t end)
      : document_(document), in_(*document.file_, begin, end) {}

  void run() {
    for (Op op = next(); op != Op::kStop; op = next()) {
      if (!scalar(op) && !container(op) && !call(op) && !housekeeping(op)) {
        fail(Fault::kDamaged,
             "its pickle has the opcode {:#04x} at byte {}, which is none of protocols 1 to 5",
             static_cast<int>(op), in_.position() - 1);
      }
    }
    document_.root_ = pop();
    document_.end_ = in_.position();
  }

 private:
  Op next() { return static_cast<Op>(in_.take(1)[0]); }

  void check_protocol() {
    const int64_t protocol = in_.number(1);
    if (protocol < 2 || protocol > 5) {
      fail(Fault::kDamaged, "its pickle has protocol {}, and only 1 to 5 are read", protocol);
    }
  }

  [[noreturn]] void malformed() const {
    fail(Fault::kDamaged, "its pickle is malformed at byte {}", in_.position());
  }

  static void limit(size_t count) {
    if (count >= kMostPickleObjects) {
      fail(Fault::kDamaged, "its pickle has more than the limit of {}",
           count_of(kMostPickleObjects, "object"));
    }
  }

  Object* make(Type type, int64_t number = 0) {
    limit(document_.objects_.size());
    return &document_.objects_.emplace_back(Object{type, number});
  }

  void push(Object* object) {
    // An object that is used again costs a pointer, not an object.
    constexpr size_t kUsesPerObject = 4;
    limit(++pushes_ / kUsesPerObject);
    stack_.push_back(object);
  }

  void push_shared(Object*& cached, Type type, int64_t number = 0) {
    if (cached == nullptr) cached = make(type, number);
    push(cached);
  }

  void push_int(int64_t number) {
    if (number < 0 || number >= std::ssize(small_ints_)) return push(make(Type::kInt, number));
    push_shared(small_ints_[static_cast<size_t>(number)], Type::kInt, number);
  }

  size_t floor() const { return marks_.empty() ? 0 : marks_.back(); }

  Object* top() const {
    if (stack_.size() <= floor()) malformed();
    return stack_.back();
  }

  Object* pop() {
    Object* object = top();
    stack_.pop_back();
    return object;
  }

  std::vector<Object*> pop(size_t count) {
    if (stack_.size() - floor() < count) malformed();
    std::vector<Object*> objects(stack_.end() - static_cast<ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return objects;
  }

  std::vector<Object*> pop_marked() {
    if (marks_.empty()) malformed();
    std::vector<Object*> objects = pop(stack_.size() - floor());
    marks_.pop_back();
    return objects;
  }

  std::string_view keep(std::string_view text) {
    constexpr size_t kLargestBlock = 64 * kKiB;
    std::deque<std::string>& blocks = document_.texts_;
    if (blocks.empty() || blocks.back().capacity() - blocks.back().size() < text.size()) {
      const size_t grown = blocks.empty() ? 256 : 2 * blocks.back().capacity();
      blocks.emplace_back().reserve(std::max(text.size(), std::min(grown, kLargestBlock)));
    }
    const size_t start = blocks.back().size();
    return std::string_view(blocks.back().append(text)).substr(start);
  }

  void push_payload(Type type, int64_t length_bytes) {
    const int64_t size = in_.number(length_bytes);
    Object* object = make(type, in_.position());
    object->size = size;
    if (size < 0 || size > kLongestName) {
      in_.skip(size);
    } else {
      object->text = keep(in_.take(size));
    }
    push(object);
  }

  void push_long(int64_t length_bytes) {
    const int64_t size = in_.number(length_bytes);
    if (size > kLongestName) fail(Fault::kDamaged, "its pickle has too long a number");
    push_number(in_.take(size));
  }

  // In two's complement, lowest byte first.
  void push_number(std::string_view bytes) {
    const size_t size = bytes.size();
    if (size > 8) {
      push(make(Type::kBigInt));
      top()->text = keep(bytes);
      return;
    }
    int64_t value = size > 0 && static_cast<signed char>(bytes.back()) < 0 ? -1 : 0;
    if (size > 0) std::memcpy(&value, bytes.data(), bytes.size());
    push_int(value);
  }

  // Protocol 1 writes bools and long numbers as text, as Python 2 did some in any protocol.
  void push_decimal() {
    const std::string line = in_.line();
    if (line == "01") return push_shared(true_, Type::kBool, 1);
    if (line == "00") return push_shared(false_, Type::kBool, 0);
    const std::string digits = line.substr(0, line.size() - (line.ends_with('L') ? 1 : 0));
    if (!passes([&] { push_number(twos_complement_of(decimal_to_hex(digits))); })) malformed();
  }

  bool scalar(Op op) {
    switch (op) {
      case Op::kNone:
        push_shared(none_, Type::kNone);
        break;
      case Op::kTrue:
        push_shared(true_, Type::kBool, 1);
        break;
      case Op::kFalse:
        push_shared(false_, Type::kBool, 0);
        break;
      case Op::kInt1:
        push_int(in_.number(1));
        break;
      case Op::kInt2:
        push_int(in_.number(2));
        break;
      case Op::kInt4:
        push_int(static_cast<int32_t>(in_.number(4)));
        break;
      case Op::kLong1:
        push_long(1);
        break;
      case Op::kLong4:
        push_long(4);
        break;
      case Op::kDecimal:
      case Op::kLongDecimal:
        push_decimal();
        break;
      case Op::kFloat:
        push(make(Type::kFloat,
                  static_cast<int64_t>(__builtin_bswap64(static_cast<uint64_t>(in_.number(8))))));
        break;
      case Op::kString1:
      case Op::kOldString1:
        push_payload(Type::kString, 1);
        break;
      case Op::kString4:
      case Op::kOldString4:
        push_payload(Type::kString, 4);
        break;
      case Op::kString8:
        push_payload(Type::kString, 8);
        break;
      case Op::kBytes1:
        push_payload(Type::kBytes, 1);
        break;
      case Op::kBytes4:
        push_payload(Type::kBytes, 4);
        break;
      case Op::kBytes8:
        push_payload(Type::kBytes, 8);
        break;
      case Op::kByteArray8:
        push_payload(Type::kByteArray, 8);
        break;
      default:
        return false;
    }
    return true;
  }

  void push_container(Type type, std::vector<Object*> items = {}) {
    if (type == Type::kDict && items.size() % 2 != 0) malformed();
    push(make(type));
    top()->items = std::move(items);
  }

  // Adds to the container on top of the stack, or to a record of a subclass of one.
  void extend(Type type, const std::vector<Object*>& items) {
    if (type == Type::kDict && items.size() % 2 != 0) malformed();
    Object* target = top();
    if (target->type == Type::kRecord) {
      Object*& part = target->items[type == Type::kDict ? Object::kAssigned : Object::kAppended];
      if (part == nullptr) part = make(type == Type::kDict ? Type::kDict : Type::kList);
      target = part;
    } else if (target->type != type) {
      malformed();
    }
    target->items.insert(target->items.end(), items.begin(), items.end());
  }

  bool container(Op op) {
    switch (op) {
      case Op::kEmptyTuple:
        push_shared(empty_tuple_, Type::kTuple);
        break;
      case Op::kEmptyList:
        push_container(Type::kList);
        break;
      case Op::kEmptyDict:
        push_container(Type::kDict);
        break;
      case Op::kEmptySet:
        push_container(Type::kSet);
        break;
      case Op::kTuple1:
        push_container(Type::kTuple, pop(1));
        break;
      case Op::kTuple2:
        push_container(Type::kTuple, pop(2));
        break;
      case Op::kTuple3:
        push_container(Type::kTuple, pop(3));
        break;
      case Op::kTuple:
        push_container(Type::kTuple, pop_marked());
        break;
      case Op::kList:
        push_container(Type::kList, pop_marked());
        break;
      case Op::kDict:
        push_container(Type::kDict, pop_marked());
        break;
      case Op::kFrozenSet:
        push_container(Type::kFrozenSet, pop_marked());
        break;
      case Op::kAppend:
        extend(Type::kList, pop(1));
        break;
      case Op::kAppends:
        extend(Type::kList, pop_marked());
        break;
      case Op::kSetItem:
        extend(Type::kDict, pop(2));
        break;
      case Op::kSetItems:
        extend(Type::kDict, pop_marked());
        break;
      case Op::kAddItems:
        extend(Type::kSet, pop_marked());
        break;
      default:
        return false;
    }
    return true;
  }

  void push_global(std::string_view module, std::string_view name) {
    if (module == "__builtin__") module = "builtins";
    if (module == "copy_reg") module = "copyreg";
    push(make(Type::kGlobal));
    top()->text = keep(fmt::format("{}.{}", module, name));
  }

  // Protocol 1 makes an object from its class, a built-in base of that, and the base's content.
  void push_reconstructed(Object::Items parts) {
    Object* content = parts[2];
    Object* arguments = make(Type::kTuple);
    const bool is_dict = content->type == Type::kDict;
    const bool is_list = content->type == Type::kList;
    if (!content->is_none() && !is_dict && !is_list) arguments->items = {content};
    push_container(Type::kRecord, {parts[0], arguments, nullptr, is_list ? content : nullptr,
                                   is_dict ? content : nullptr});
  }

  void push_record(std::vector<Object*> call) {
    if (call[0]->text == "copyreg._reconstructor" && call[1]->type == Type::kTuple &&
        call[1]->items.size() == 3)
      return push_reconstructed(call[1]->items);
    // With keyword arguments, the two kinds are kept as a pair.
    if (call.size() > 2 && !call[2]->items.empty()) {
      Object* both = make(Type::kTuple);
      both->items = {call[1], call[2]};
      call[1] = both;
    }
    push_container(Type::kRecord, {call[0], call[1], nullptr, nullptr, nullptr});
    Object& record = *top();
    // Python 2 gave an OrderedDict its items as a list of pairs.
    if (record.class_name() != "collections.OrderedDict" || !record.argument(0).is_sequence())
      return;
    for (const Object* pair : record.argument(0).elements()) {
      if (!pair->is_sequence() || pair->elements().size() != 2) malformed();
      for (Object* item : pair->elements()) push(item);
      extend(Type::kDict, pop(2));
    }
  }

  bool call(Op op) {
    switch (op) {
      case Op::kGlobal: {
        const std::string module = in_.line();
        push_global(module, in_.line());
        break;
      }
      case Op::kStackGlobal: {
        const std::vector<Object*> names = pop(2);
        push_global(names[0]->string(), names[1]->string());
        global_bytes_ += std::ssize(top()->text);
        if (global_bytes_ > kLargestPickle) malformed();
        break;
      }
      case Op::kExtension1:
        push_global("extension", std::to_string(in_.number(1)));
        break;
      case Op::kExtension2:
        push_global("extension", std::to_string(in_.number(2)));
        break;
      case Op::kExtension4:
        push_global("extension", std::to_string(in_.number(4)));
        break;
      case Op::kReduce:
      case Op::kNew:
        push_record(pop(2));
        break;
      case Op::kNewWithKeywords:
        push_record(pop(3));
        break;
      case Op::kBuild: {
        Object* state = pop();
        if (top()->type != Type::kRecord) malformed();
        top()->items[Object::kState] = state;
        break;
      }
      case Op::kPersistent:
        push_container(Type::kPersistent, pop(1));
        document_.persistent_ids_.push_back(top()->items[0]);
        break;
      case Op::kNextBuffer:
        fail(Fault::kDamaged, "its pickle refers to a buffer that was kept outside the file");
      default:
        return false;
    }
    return true;
  }

  // Picklers number the memo without gaps, from 0 or 1.
  void put(int64_t index) {
    constexpr int64_t kSlack = 256;
    if (index > std::ssize(memo_) + kSlack || index > static_cast<int64_t>(pushes_) + kSlack) {
      malformed();
    }
    memo_.resize(std::max(memo_.size(), static_cast<size_t>(index) + 1));
    memo_[static_cast<size_t>(index)] = top();
  }

  void get(int64_t index) {
    if (index >= std::ssize(memo_) || memo_[static_cast<size_t>(index)] == nullptr) malformed();
    push(memo_[static_cast<size_t>(index)]);
  }

  bool housekeeping(Op op) {
    switch (op) {
      case Op::kMark:
        // A class takes a few marks for each level of nesting.
        if (std::ssize(marks_) >= int64_t{16} * kDeepestNesting) {
          fail(Fault::kDamaged, "it is nested deeper than the limit of {}", kDeepestNesting);
        }
        marks_.push_back(stack_.size());
        break;
      case Op::kPop:
        pop();
        break;
      case Op::kPopMark:
        pop_marked();
        break;
      case Op::kDup:
        push(top());
        break;
      case Op::kPut1:
        put(in_.number(1));
        break;
      case Op::kPut4:
        put(in_.number(4));
        break;
      case Op::kMemoize:
        put(std::ssize(memo_));
        break;
      case Op::kGet1:
        get(in_.number(1));
        break;
      case Op::kGet4:
        get(in_.number(4));
        break;
      case Op::kFrame:
        in_.take(8);
        break;
      case Op::kProtocol:
        check_protocol();
        break;
      case Op::kReadOnlyBuffer:
        break;
      default:
        return false;
    }
    return true;
  }

  Document& document_;
  Input in_;
  std::vector<Object*> stack_;
  std::vector<size_t> marks_;
  std::vector<Object*> memo_;
  size_t pushes_ = 0;
  int64_t global_bytes_ = 0;
  Object* none_ = nullptr;
  Object* true_ = nullptr;
  Object* false_ = nullptr;
  Object* empty_tuple_ = nullptr;
  std::array<Object*, 256> small_ints_{};
};

Document::Document(std::shared_ptr<const ReadFile> file, int64_t begin, int64_t end)
    : file_(std::move(file)), begin_(begin) {
  Machine(*this, begin, end).run();
}

std::string Document::payload(const Object& object) const {
  if (object.type != Type::kString && object.type != Type::kBytes &&
      object.type != Type::kByteArray) {
    fail(Fault::kDamaged, "expected a string");
  }
  if (std::ssize(object.text) == object.size) return std::string(object.text);
  if (!file_) fail(Fault::kDamaged, "it has a long string where none is expected");
  if (object.size > kLargestPickledString) {
    fail(Fault::kDamaged, "it has a string of {}, and the limit is {}", format_bytes(object.size),
         format_bytes(kLargestPickledString));
  }
  return read_text(*file_, object.number, object.size);
}

}  // namespace shardkeep::pickle
