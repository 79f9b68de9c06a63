#include "formats/paddle/files.h"

#include "formats/paddle/quantized.h"
#include "formats/safetensors/file.h"
#include "formats/torch/unpickler.h"
#include "tensor/views.h"

namespace shardkeep::paddle {
namespace {

using tree::Node;

Item retagged(const Item& item) {
  const auto spec = std::make_shared<Spec>(*item.spec);
  if (spec->dtype == DType::kUInt16) spec->dtype = DType::kBFloat16;
  spec->type = "paddle";
  return {spec, item.content, item.key};
}

// The tensor that a call stands for: tuple((name, array)), or eval("data", {"data": array}).
std::optional<Node> tensor_in(const Node& call) {
  const Node* function = call.find("__class__");
  const Node* arguments = call.find("__args__");
  if (function == nullptr || arguments == nullptr || arguments->members.empty()) return {};
  const std::string name = function->as_string().value_or("");
  const Node& last = arguments->members.back().node;
  Node tensor;
  if (name == "builtins.tuple" && last.members.size() == 2) {
    tensor = last.members[1].node;
    tensor.text = last.members[0].node.as_string().value_or("");
  } else if (name == "builtins.eval" && last.members.size() == 1) {
    tensor = last.members[0].node;
  } else if (name.ends_with("._reconstruct_dense_tensor_data")) {
    tensor = last;
  }
  return tensor.form == Node::kTensor ? std::optional(tensor) : std::nullopt;
}

void find_tensors(Node& node) {
  if (node.form == Node::kTensor) node.item = retagged(node.item);
  for (tree::Member& member : node.members) find_tensors(member.node);
  if (auto tensor = tensor_in(node)) node = std::move(*tensor);
}

// Under protocols 2 and 3, an array of over 1 GiB is stored as flat parts.
void join_parts(Node& root) {
  for (const auto& [key, plan] : root.take("UnpackBigParamInfor@@").value_or(Node()).members) {
    const Node* sizes = plan.find("OriginShape");
    const Node* names = plan.find("slices");
    std::vector<Slab> slabs;
    int64_t count = 0;
    for (const tree::Member& name : (names != nullptr ? *names : Node()).members) {
      const Node part = root.take(name.node.as_string().value_or("")).value_or(Node());
      if (part.form != Node::kTensor || part.item.spec->shape.size() != 1 ||
          (!slabs.empty() && part.item.spec->dtype != slabs[0].item.spec->dtype))
        break;
      slabs.push_back({part.item, 0, part.item.spec->shape[0]});
      count += slabs.back().size;
    }
    Dims shape;
    for (const tree::Member& size : (sizes != nullptr ? *sizes : Node()).members)
      shape.push_back(size.node.integer().value_or(-1));
    check_shape(shape);
    if (slabs.empty() || count != volume(shape))
      fail(Fault::kDamaged, "the parts of {} do not add up to it", quote(key.text));
    root.add(key, Node::tensor(reshaped(joined(slabs, 0), shape)));
  }
}

void apply_name_table(Node& root) {
  std::unordered_map<std::string, std::string> names;
  for (const auto& [key, name] : root.take(kNameTable).value_or(Node()).members)
    names[key.text] = name.as_string().value_or("");
  for (auto& [key, node] : root.members) {
    const auto found = names.find(key.text);
    if (node.form == Node::kTensor && found != names.end()) node.text = found->second;
  }
}

}  // namespace

Node read_file(CheckpointBuilder& builder, const SourceFile& part) {
  const auto file = part.open();
  // The header of safetensors may start as a pickle does.
  const std::string start = read_text(*file, 0, std::min<int64_t>(file->size(), 9));
  if (!start.starts_with('\x80') || start.ends_with(std::string_view("\0\0\0\0{", 5))) {
    if (!part.path().ends_with(".safetensors") && !start.ends_with('{')) {
      fail(Fault::kDamaged, "{} ({}) does not start as the output of paddle.save does",
           quote(part.path()), part.source.role);
    }
    Node root = safetensors::weights_of(part, safetensors::header_of(part));
    for (tree::Member& member : root.members) member.node.item = retagged(member.node.item);
    reading(part.path(), [&] { dequantize(builder, root); });
    return root;
  }
  return reading(part.path(), [&] {
    const torch::Archive archive(part, file);
    Node root = torch::Unpickler(archive, builder).node(archive.root());
    find_tensors(root);
    if (root.form != Node::kDict) return root;
    join_parts(root);
    apply_name_table(root);
    return root;
  });
}

Node read_dict(CheckpointBuilder& builder, const SourceFile& part) {
  Node root = read_file(builder, part);
  if (root.form != Node::kDict)
    fail(Fault::kDamaged, "{} ({}) holds no state_dict", quote(part.path()), part.source.role);
  return root;
}

}  // namespace shardkeep::paddle
