// Writes a checkpoint as a DCP folder.
#include "formats/dcp/folder.h"
#include "formats/dcp/folder_writer.h"
#include "formats/tree/nesting.h"

namespace shardkeep::dcp {
namespace {

using tree::Node;

// Dicts are always entered, lists if they hold a tensor or a dict, and tuples never.
bool is_entered(const Node& node) {
  const auto demands_it = [](const tree::Member& member) {
    return member.node.form == Node::kTensor || is_entered(member.node);
  };
  return node.form == Node::kDict ||
         (node.form == Node::kList && std::ranges::any_of(node.members, demands_it));
}

void add_flattened(FolderWriter& folder, std::vector<tree::Key>& path, const Node& node) {
  if (node.form == Node::kTensor) return folder.add_tensor(path, node);
  if (!is_entered(node)) return folder.add_value(path, node);
  for (size_t i = 0; i < node.members.size(); ++i) {
    path.push_back(node.form == Node::kDict ? tree::Key{node.members[i].key.text}
                                            : tree::Key::number(static_cast<int64_t>(i)));
    add_flattened(folder, path, node.members[i].node);
    path.pop_back();
  }
}

}  // namespace

void write(const Conversion& conversion) {
  FolderOutput folder_output(conversion);
  const tree::Nested nested = tree::nest(conversion);
  FolderWriter folder(conversion);
  std::vector<tree::Key> path;
  add_flattened(folder, path, nested.root);
  folder.add_to(folder_output, "", nested.provenance.encode());
  folder_output.publish(is_metadata_name,
                        [](const std::string& name) { return name.ends_with(kDataSuffix); });
}

}  // namespace shardkeep::dcp
