// Tells which parameter each name of a state or a catalog is about. A guide speaks only of
// parameters; optimizer state and further copies of a model follow them.
#pragma once

#include <set>
#include <unordered_map>

#include "tensor/catalog.h"

namespace shardkeep {

// A name in three parts, such as "optimizer/", "layers.0.weight" and "/exp_avg".
struct Subject {
  std::string before;
  std::string parameter;
  std::string after;  // Empty unless it is in an optimizer.

  std::string name_for(const std::string& other) const { return before + other + after; }
  bool is_optimizer_state() const { return !after.empty(); }
  // Whether it is kept by position, because its optimizer does not name its parameter.
  bool is_unnamed() const { return parameter.starts_with('@'); }
};

class Subjects {
 public:
  Subjects() = default;
  explicit Subjects(const std::vector<Entry>& entries);
  // Call `add` for every name, and then `add_shape`, before anything else.
  void add(std::string_view name, const Spec& spec);
  void add_shape(std::string_view name, const Spec& spec);

  // Returns nothing for what is about no parameter, such as a rank's own state.
  std::optional<Subject> of(std::string_view name, const Spec& spec) const;
  std::optional<Subject> of(const Entry& entry) const { return of(entry.name, entry.spec()); }

  enum Relation : uint8_t {
    kFollows,  // It is the parameter, or is shaped like it.
    kApart,    // A value, or optimizer state that is one number.
    kMisfit,   // Optimizer state of another shape, to which no rule applies.
  };
  Relation relation(const Subject& subject, const Spec& spec) const;

  // Returns null if the parameter itself is not there.
  const Dims* shape_of(const std::string& parameter) const;

  // Whether it is the model's parameter, a copy or its optimizer state. With no model, any tensor.
  bool is_of_model(const Subject& subject) const;
  // The parameters for which `is_of_model` is true.
  std::vector<std::string> parameters() const;

 private:
  std::set<std::string, std::less<>> keys_;
  std::vector<std::string> optimizers_;  // With their "/".
  std::unordered_map<std::string, Dims> shapes_;
  std::set<std::string> in_model_;
  std::set<std::string> elsewhere_;
};

}  // namespace shardkeep
