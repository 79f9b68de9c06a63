// Finds the rule for a parameter, also where the rule names only a parameter that it is tied to.
#pragma once

#include "guide/guide.h"
#include "guide/subjects.h"

namespace shardkeep {

class RuleFinder {
 public:
  enum Question : uint8_t { kLayout, kPadding };
  RuleFinder(const Guide& guide, Question question) : guide_(guide), question_(question) {}

  void meet(const std::string& parameter, Identity identity);
  void meet(const std::vector<Entry>& entries, const Subjects& subjects);
  // Returns null if there is none.
  const Rule* find(const std::string& parameter);

 private:
  const Rule* own(const std::string& parameter);

  const Guide& guide_;
  Question question_;
  std::unordered_map<std::string, const Rule*> own_;
  std::unordered_map<std::string, Identity> identities_;
  std::map<Identity, const Rule*> shared_;
};

}  // namespace shardkeep
