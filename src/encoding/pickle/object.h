// What a pickle holds, as inert data. No class is looked up, and nothing is called.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shardkeep::pickle {

enum class Type : uint8_t {
  kNone,
  kBool,
  kInt,
  kBigInt,  // `text` has its bytes: two's complement, lowest first.
  kFloat,
  kString,
  kBytes,
  kByteArray,
  kTuple,
  kList,
  kDict,  // `items` has keys and values in turn.
  kSet,
  kFrozenSet,
  kGlobal,      // `text` is "<module>.<name>".
  kRecord,      // What a call would have returned. `items` is indexed by Part.
  kPersistent,  // `items` has its id.
};

// Objects may be shared and may hold themselves. The accessors fail with Fault::kDamaged where an
// object is not what they are for.
struct Object {
  enum Part : uint8_t { kCallable, kArguments, kState, kAppended, kAssigned, kParts };
  using Items = std::span<Object* const>;

  Type type = Type::kNone;
  int64_t number = 0;  // A bool, an int, a float's bits, or the offset of a string in the file.
  int64_t size = 0;    // Of a string, whose `text` is empty if it was too large to copy.
  std::string_view text;
  std::vector<Object*> items;

  static const Object& none();
  bool is_none() const { return type == Type::kNone; }

  // Returns a part of a record; None if there is no such part, or this is no record.
  const Object& part(Part which) const;
  const Object& argument(size_t index) const;
  // Returns the name of a record's callable; empty if this is no record.
  std::string_view class_name() const;

  int64_t integer(int64_t least = 0, int64_t most = INT64_MAX) const;
  double real() const;
  std::string_view string() const;
  bool is_true() const { return (type == Type::kBool || type == Type::kInt) && number != 0; }

  bool is_sequence() const;
  // Returns the elements of a list, a tuple or a torch.Size.
  Items elements() const;
  const Object& element(size_t index) const;

  // Keys and values in turn: of a dict, of a subclass of it, or the attributes of a record. Empty
  // for anything else.
  Items members() const;
  // These search the members one by one. What is absent is None, or for `at` an error.
  const Object* find(std::string_view key) const;
  const Object& operator[](std::string_view key) const;
  const Object& at(std::string_view key) const;

  template <typename Visit>
  void for_each_member(const Visit& visit) const {
    const Items all = members();
    for (size_t i = 0; i + 1 < all.size(); i += 2) visit(*all[i], *all[i + 1]);
  }
};

}  // namespace shardkeep::pickle
