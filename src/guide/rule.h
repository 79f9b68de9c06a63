// One line of a guide. docs/guides.md has the format.
#pragma once

#include "guide/pattern.h"
#include "tensor/dims.h"

namespace shardkeep {

enum class Verb : uint8_t {
  // How tensor-parallel ranks hold a tensor.
  kSplit,
  kReplicate,
  kAverage,
  kRefuse,
  // What the whole tensor is.
  kPad,
  kTie,
  kDrop,
  kFp32,
  // Which ranks have it.
  kLayers,
  kExperts,
  kFirst,
  kLast,
  // What it is called elsewhere.
  kAlias,
  kRename,
};

// Indices of one dimension.
struct Span {
  int64_t begin = 0;
  int64_t size = 0;

  friend auto operator<=>(const Span&, const Span&) = default;
};
using Spans = std::vector<Span>;

struct Rule {
  Verb verb = Verb::kSplit;
  std::vector<Pattern> left;
  std::vector<Pattern> right;     // After "->" or "=".
  std::optional<Pattern> beside;  // A rename applies only where this parameter is there too.

  int64_t dim = 0;
  std::optional<int64_t> size;  // Also the count of layers or experts.
  int64_t multiple = 1;
  int64_t groups = 1;
  Dims sections;
  Dims heads;
  Dims view;
  Dims rotary;                // The size of a head for each name on the right; 0 for no change.
  std::vector<Spans> ranges;  // By rank.
  bool is_stack = false;      // The sections of the left tensor have a dimension of their own.
  bool needs_zeros = false;   // What it drops must be all zeros.
  bool interleaved = false;
  bool transpose = false;
  bool is_default = false;   // It is a format's default, and says nothing of this model.
  bool is_optional = false;  // It need not match anything.

  std::string text;     // The line, with values in place of expressions, and without its comment.
  std::string comment;  // For a refusal, the reason.
  std::string where;    // "line 3 of 'my.guide'".
  std::string lacking;  // Sizes that it needs, and that had no value.

  // "'split *.w dim=1' (line 3 of 'my.guide')".
  std::string describe() const;
  // Fails, saying what to do, unless it has all of its sizes. `name` is what it is wanted for.
  void require_sizes(std::string_view name) const;
  // Returns `dim`, counted from the front. Fails if `shape` has no such dimension.
  size_t dim_in(const Dims& shape) const;
};

// Returns nothing if its condition is false. Fails on bad syntax, without saying where.
std::optional<Rule> parse_rule(const std::vector<std::string_view>& words,
                               const SizeLookup& lookup);

// Splits at any of `separators`, and drops empty parts.
std::vector<std::string_view> split_text(std::string_view text, std::string_view separators);

}  // namespace shardkeep
