// Tensors by key, in the order in which they were added.
#pragma once

#include <unordered_map>

#include "formats/tree/node.h"

namespace shardkeep::paddle {

class Tensors {
 public:
  Tensors() = default;
  // Takes the tensors that are direct members of `dict`.
  explicit Tensors(const tree::Node& dict) {
    for (const auto& [key, node] : dict.members) {
      if (node.form == tree::Node::kTensor) add(key.text, node.item);
    }
  }

  // Returns false, and keeps the first, if the key is taken.
  bool add(const std::string& key, const Item& item) {
    if (!positions_.emplace(key, all_.size()).second) return false;
    all_.emplace_back(key, item);
    return true;
  }

  const Item* find(const std::string& key) const {
    const auto found = positions_.find(key);
    return found == positions_.end() ? nullptr : &all_[found->second].second;
  }

  const std::vector<std::pair<std::string, Item>>& all() const { return all_; }
  bool empty() const { return all_.empty(); }

  tree::Node node() const {
    tree::Node dict;
    for (const auto& [key, item] : all_) dict.add({key}, tree::Node::tensor(item));
    return dict;
  }

 private:
  std::vector<std::pair<std::string, Item>> all_;
  std::unordered_map<std::string, size_t> positions_;
};

}  // namespace shardkeep::paddle
