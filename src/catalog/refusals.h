// Refuses a use of a checkpoint whose result would be wrong or incomplete. Each error names the
// choice that lets the work go on.
#pragma once

#include "catalog/checkpoint.h"
#include "tensor/state.h"

namespace shardkeep {

// Starts the type of a value that only describes what a pickle has; the rest says what that is.
// An object with tensors in it is a dict of its attributes, with such a value under kClassKey.
constexpr std::string_view kDescriptionType = "description of ";
constexpr const char* kClassKey = "__class__";

// Fails if a tensor subclass is under `keys`, since its inner tensors would be taken for values.
// `what` needs the values, as "--dtype" does.
void refuse_subclasses(const Catalog& catalog, std::span<const std::string> keys,
                       std::string_view what);

// "'args' is an object of the class argparse.Namespace", and the name by which to leave it out.
struct DescribedEntry {
  std::string name;
  std::string text;
};

// Returns nothing unless the entry is such a description.
std::optional<DescribedEntry> description_in(const Entry& entry);

// "--only '!a' --only '!b'", or the same as an argument of a load.
std::string how_to_leave_out(std::span<const std::string> names, Caller caller);

// Gives the dtype in which a load or a conversion takes a name. Nothing if it does not take it.
using TakenAs = std::function<std::optional<DType>(const std::string& name)>;

// Says what is wrong if raw quantized numbers would end up where values belong, which is the risk
// kUnscaledCast. A state that takes the scales applies them; an output's reader may not. With
// `wants_floats`, all weights are meant to become floats.
std::optional<std::string> find_unscaled_cast(const Checkpoint& checkpoint, const TakenAs& taken_as,
                                              Caller caller, bool wants_floats = false);

// Call it before a load into `state`, whose top-level keys are `keys`.
void check_loadable(const Checkpoint& checkpoint, const State& state,
                    std::span<const std::string> keys, bool strict);

// Call it before one tensor is read.
void check_readable(const Checkpoint& checkpoint, std::string_view name);

// Call it before what is under `keys` is converted.
void check_convertible(const Checkpoint& checkpoint, std::span<const std::string> keys);

}  // namespace shardkeep
