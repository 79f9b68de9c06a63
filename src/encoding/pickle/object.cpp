#include "encoding/pickle/object.h"

#include <bit>

#include "base/error.h"
#include "base/text.h"

namespace shardkeep::pickle {

const Object& Object::none() {
  static const Object kNothing;
  return kNothing;
}

const Object& Object::part(Part which) const {
  return type == Type::kRecord && items[which] != nullptr ? *items[which] : none();
}

const Object& Object::argument(size_t index) const {
  const Object& arguments = part(kArguments);
  return arguments.type == Type::kTuple && index < arguments.items.size() ? *arguments.items[index]
                                                                          : none();
}

std::string_view Object::class_name() const {
  const Object* callable = &part(kCallable);
  // The legacy form of torch.save keeps a module's class as ("module", class, file, source).
  if (callable->type == Type::kPersistent && callable->items[0]->items.size() > 1 &&
      callable->items[0]->type == Type::kTuple) {
    callable = callable->items[0]->items[1];
  }
  return callable->type == Type::kGlobal ? callable->text : "";
}

int64_t Object::integer(int64_t least, int64_t most) const {
  if (type != Type::kInt || number < least || number > most) {
    fail(Fault::kDamaged, "expected a whole number from {} to {}", least, most);
  }
  return number;
}

double Object::real() const {
  if (type != Type::kFloat) fail(Fault::kDamaged, "expected a floating-point number");
  return std::bit_cast<double>(number);
}

std::string_view Object::string() const {
  if (type != Type::kString || std::ssize(text) != size) {
    fail(Fault::kDamaged, "expected a name, of at most 4 KiB");
  }
  return text;
}

bool Object::is_sequence() const {
  return type == Type::kTuple || type == Type::kList || class_name() == "torch.Size";
}

Object::Items Object::elements() const {
  const Object& held = class_name() == "torch.Size" ? argument(0) : *this;
  if (held.type != Type::kTuple && held.type != Type::kList) {
    fail(Fault::kDamaged, "expected a list or a tuple");
  }
  return held.items;
}

const Object& Object::element(size_t index) const {
  const Items all = elements();
  if (index >= all.size()) fail(Fault::kDamaged, "expected a list of {} or more", index + 1);
  return *all[index];
}

Object::Items Object::members() const {
  if (type == Type::kDict) return items;
  if (!part(kAssigned).is_none() || class_name() == "collections.OrderedDict") {
    return part(kAssigned).items;
  }
  return part(kState).type == Type::kDict ? Items(part(kState).items) : Items();
}

const Object* Object::find(std::string_view key) const {
  const Items all = members();
  for (size_t i = 0; i + 1 < all.size(); i += 2) {
    if (all[i]->type == Type::kString && all[i]->text == key) return all[i + 1];
  }
  return nullptr;
}

const Object& Object::operator[](std::string_view key) const {
  const Object* found = find(key);
  return found != nullptr ? *found : none();
}

const Object& Object::at(std::string_view key) const {
  const Object& found = (*this)[key];
  if (found.is_none()) fail(Fault::kDamaged, "it lacks {}", quote(key));
  return found;
}

}  // namespace shardkeep::pickle
