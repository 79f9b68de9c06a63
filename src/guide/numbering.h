// A rank's place in a job, and the global numbers of its layers and experts.
#pragma once

#include "guide/guide.h"

namespace shardkeep {

struct Coordinates {
  struct Axis {
    int rank = 0;
    int size = 1;
  };
  Axis tp;
  Axis pp;
  Axis ep;
  // Global numbers, in the order of the local ones. If unset, an even share.
  std::optional<std::vector<int64_t>> layers;
  std::optional<std::vector<int64_t>> experts;
};

// A name's number under a layers or an experts rule.
class Numbered {
 public:
  // Returns nothing if no rule with `verb` matches.
  static std::optional<Numbered> find(const Guide& guide, Verb verb, std::string_view parameter);

  // The name's numbers under the layers rules and the experts rules.
  static std::vector<Numbered> all_in(const Guide& guide, std::string_view parameter);

  const Rule& rule() const { return *match_.rule; }
  int64_t number() const { return match_.captures.numbers.begin()->second; }
  std::string with(int64_t number) const;

 private:
  explicit Numbered(Guide::Match match) : match_(std::move(match)) {}
  Guide::Match match_;
};

// How many numbers each rule has among `parameters`: the highest, plus one.
using Counts = std::map<const Rule*, int64_t>;
Counts count_numbers(const Guide& guide, const std::vector<std::string>& parameters);

struct Miscount {
  Verb verb;
  bool is_gap;  // Otherwise the highest number does not suit the rule's count.
  std::string text;
};
// Finds the rules for which `parameters`, with global numbers, lack a number or have too many.
std::vector<Miscount> find_miscounts(const Guide& guide,
                                     const std::vector<std::string>& parameters);

class Numbering {
 public:
  // `totals` serve for rules that have no count.
  Numbering(const Guide& guide, const Coordinates& place, Counts totals = {})
      : guide_(guide), place_(place), totals_(std::move(totals)) {}

  std::string global(std::string parameter) const;
  // Returns nothing if the rank does not have it.
  std::optional<std::string> local(std::string parameter) const;
  bool has(const Numbered& global) const;

 private:
  using Numbers = std::optional<std::vector<int64_t>>;  // Nothing if the rank has all of them.
  const Numbers& own_numbers(const Rule& rule) const;
  Numbers find_own_numbers(const Rule& rule) const;

  const Guide& guide_;
  const Coordinates& place_;
  Counts totals_;
  mutable std::map<const Rule*, Numbers> own_;
};

}  // namespace shardkeep
