#include "formats/torch/pickler.h"

#include "base/json.h"
#include "formats/torch/archive.h"

namespace shardkeep::torch {
namespace {

using tree::Node;

void write_torch_value(pickle::Writer& out, const Json& parts, const NodeWriter& write) {
  const std::string kind = parts.at(0);
  if (kind == "dtype")
    return out.global("torch", name_of(parse_dtype(parts.at(1).get<std::string>())));
  const Node content = tree::from_json(dump_json(parts.at(1)));
  if (kind == "tensor") return write(content);
  out.call("torch", kind == "size" ? "Size" : "device", [&] { write(content); });
}

// Writes a tagged value. What weights_only refuses, such as a numpy scalar, becomes the nearest
// thing that it takes.
void write_tagged(pickle::Writer& out, const std::string& tag, const Json& content,
                  const NodeWriter& write) {
  const auto write_json = [&](const Json& json) { write(tree::from_json(dump_json(json))); };
  const auto bytes = [](const Json& json) { return tree::from_base64(json.get<std::string>()); };
  if (tag == "$int") return out.big_integer(content.get<std::string>());
  if (tag == "$float") return out.real(std::strtod(content.get<std::string>().c_str(), nullptr));
  if (tag == "$bytes") return out.bytes(bytes(content));
  if (tag == "$bytearray")
    return out.call("__builtin__", "bytearray", [&] { out.bytes(bytes(content)); });
  if (tag == "$bytesio") {
    return out.instance("_io", "BytesIO", [&] {
      out.tuple([&] {
        out.bytes(bytes(content.at(0)));
        write_json(content.at(1));
        out.none();
      });
    });
  }
  if (tag == "$set" || tag == "$frozenset") {
    return out.call("__builtin__", "set", [&] { write_json(content); });
  }
  if (tag == "$complex") {
    return out.call("__builtin__", "complex", [&] { std::ranges::for_each(content, write_json); });
  }
  if (tag == "$numpy") {
    return write(Node::number(parse_dtype(content.at(0).get<std::string>()), bytes(content.at(1))));
  }
  if (tag == "$torch") return write_torch_value(out, content, write);
  if (tag == "$enum") return write_json(content.at(2));
  write_json(tag == "$deque" ? content.at(0) : content);
}

void write_value(pickle::Writer& out, const std::string& text, const NodeWriter& write) {
  interpreting(shorten(text, 60), [&] {
    const Json json = parse_json(text);
    if (json.is_null()) return out.none();
    if (json.is_boolean()) return out.boolean(json.get<bool>());
    if (json.is_number_float()) return out.real(json.get<double>());
    if (const auto digits = big_integer_in(json)) return out.big_integer(decimal_to_hex(*digits));
    if (json.is_number()) return out.integer(json_int(json, INT64_MIN));
    if (json.is_string()) return out.string(json.get_ref<const std::string&>());
    if (json.is_object() && json.size() == 1 && json.begin().key().starts_with('$')) {
      const Node node = tree::from_json(text);
      if (node.form == Node::kValue)
        return write_tagged(out, json.begin().key(), json.front(), write);
    }
    write(tree::from_json(text));
  });
}

}  // namespace

Output archive_file(const Conversion& conversion, std::string name, const Node& node,
                    ArchiveWriter::DTypeChoice dtype_of) {
  const auto writer = std::make_shared<ArchiveWriter>(conversion, std::move(dtype_of));
  writer->add(node);
  Output output = writer->output(std::move(name));
  output.fill = [writer, own = output.fill](int64_t offset, std::span<std::byte> out) {
    own(offset, out);
  };
  return output;
}

void write_size(pickle::Writer& out, const Dims& dims) {
  out.call("torch", "Size", [&] { out.numbers(dims); });
}

void write_node(pickle::Writer& out, const Node& node, const NodeWriter& write_tensor) {
  const auto write = [&](const Node& inner) { write_node(out, inner, write_tensor); };
  const auto members = [&] {
    for (const auto& [key, member] : node.members) {
      if (node.form == Node::kDict && key.is_text) out.string(key.text);
      if (node.form == Node::kDict && !key.is_text) write(Node::value(key.text));
      write(member);
    }
  };
  if (node.form == Node::kValue) return write_value(out, node.text, write);
  if (node.form == Node::kTensor) return write_tensor(node);
  if (node.form == Node::kList) return out.list(members);
  if (node.form == Node::kTuple) return out.tuple(members);
  if (node.text.empty()) return out.dict(members);
  if (const size_t dot = node.text.rfind('.'); dot != std::string::npos)
    return out.instance(node.text.substr(0, dot), node.text.substr(dot + 1),
                        [&] { out.dict(members); });
  out.call("collections", node.text, [&] { out.dict(members); });
}

void ArchiveWriter::write_tensor(pickle::Writer& out, const Node& tensor, const Box& box) {
  const Spec& spec = *tensor.item.spec;
  const DType dtype = dtype_of_ ? dtype_of_(spec) : conversion_.dtype_of(spec);
  if (info(dtype).packed_bits == 6)
    fail(Fault::kInvalid, "PyTorch has no dtype for the 6-bit floats of {}", quote(tensor.text));
  const auto [key, added] =
      keys_.try_emplace({tensor.item.content.get(), tensor.item.key}, storages_.size());
  if (added) {
    storages_.push_back({static_cast<uint32_t>(items_.size()), box, dtype, 0});
    items_.push_back({tensor.text, tensor.item, nullptr});
  }
  const std::string number = std::to_string(key->second);
  const bool typed = !storage_class(dtype).empty();
  out.call("torch._utils", typed ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3", [&] {
    out.persistent([&] {
      out.string("storage");
      out.global(typed ? "torch" : "torch.storage",
                 typed ? storage_class(dtype) : "UntypedStorage");
      out.string(number);
      out.string("cpu");
      out.integer(box.volume() * (typed ? 1 : size_of(dtype)));
    });
    out.integer(0);
    out.numbers(box.shape);
    out.numbers(dense_strides(box.shape, 1));
    out.boolean(false);
    out.call("collections", "OrderedDict", [] {});
    if (!typed) out.global("torch", name_of(dtype));
  });
}

zip::Writer::Extent ArchiveWriter::finish(pickle::Writer out, std::string_view provenance) {
  zip_.add_text("archive/data.pkl", std::move(out).finish());
  zip_.add_text("archive/byteorder", "little");
  for (size_t key = 0; key < storages_.size(); ++key) {
    zip_.add_box(fmt::format("archive/data/{}", key), storages_[key]);
  }
  zip_.add_text("archive/version", "3\n");
  if (!provenance.empty()) zip_.add_text(fmt::format("archive/{}", kProvenanceName), provenance);
  storages_.clear();
  keys_.clear();
  return zip_.finish_archive();
}

zip::Writer::Extent ArchiveWriter::add(const Node& node, std::string_view provenance) {
  pickle::Writer out;
  write_node(out, node, [&](const Node& tensor) {
    write_tensor(out, tensor, Box::whole(tensor.item.spec->shape));
  });
  return finish(std::move(out), provenance);
}

zip::Writer::Extent ArchiveWriter::add(const Node& tensor, const Box& box) {
  pickle::Writer out;
  write_tensor(out, tensor, box);
  return finish(std::move(out), "");
}

}  // namespace shardkeep::torch
