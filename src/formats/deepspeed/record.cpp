#include "formats/deepspeed/record.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <re2/re2.h>

#include <numeric>
#include <set>

#include "base/numbers.h"
#include "tensor/box.h"

namespace shardkeep::deepspeed {
namespace {

using tree::Node;

const Node& member(const Node& node, std::string_view key) {
  static const Node none;
  const Node* found = node.find(key);
  return found != nullptr ? *found : none;
}

int64_t number_in(const Node& node) {
  const bool is_negative = node.text.starts_with('-');
  const auto number = parse_digits(std::string_view(node.text).substr(is_negative ? 1 : 0));
  if (!number) fail(Fault::kInvalid, "a number is missing");
  return is_negative ? -*number : *number;
}

Dims numbers_of(const Node& list) {
  Dims numbers;
  for (const auto& [key, node] : list.members) numbers.push_back(number_in(node));
  return numbers;
}

std::string listed(const Dims& numbers) { return fmt::format("{}", fmt::join(numbers, ",")); }

std::string ranges_option(const std::vector<Spans>& ranks) {
  std::vector<std::string> texts;
  for (const Spans& spans : ranks) {
    std::vector<std::string> own;
    for (const Span& span : spans)
      own.push_back(fmt::format("{}:{}", span.begin, checked_add(span.begin, span.size)));
    texts.push_back(own.empty() ? "0:0" : fmt::format("{}", fmt::join(own, ",")));
  }
  return fmt::format(" ranges={}", fmt::join(texts, "|"));
}

// The box of a dense tensor that one side of a piece of an affine map stands for.
Box box_of(const Node& side, const Dims& piece, const Dims& shape) {
  check_shape(shape);
  const Dims dense = dense_strides(shape, 1);
  if (side.members.size() == 2 && piece.size() == shape.size()) {
    const int64_t offset = number_in(side.members[0].node);
    Dims strides = numbers_of(side.members[1].node);
    for (size_t d = 0; d < strides.size() && d < piece.size(); ++d) {
      if (piece[d] == 1) strides[d] = dense[d];
    }
    if (strides == dense && offset >= 0 && offset < volume(shape)) {
      Box box{index_at(Box::whole(shape), offset), piece};
      if (lies_within(box, shape)) return box;
    }
  }
  fail(Fault::kInvalid, "its affine map has a piece that is no box");
}

// The options of a split that does what an affine map does; nothing if the tensor is replicated.
std::optional<std::string> split_by_map(const Node& map) {
  const Dims shape = numbers_of(member(map, "logical_shape"));
  std::vector<std::map<Box, Box>> ranks;  // The boxes of the whole, by their places in the shard.
  std::set<size_t> dims;
  for (const auto& [number, rank] : member(map, "ranks").members) {
    if (number.text != std::to_string(ranks.size()))
      fail(Fault::kInvalid, "its affine map skips a rank");
    ranks.emplace_back();
    for (const auto& [unused, piece] : member(rank, "pieces").members) {
      const Dims size = numbers_of(member(piece, "shape"));
      check_shape(size);
      if (piece.find("scale") != nullptr) fail(Fault::kInvalid, "its affine map scales it");
      if (volume(size) == 0) continue;
      const Box whole = box_of(member(piece, "source"), size, shape);
      ranks.back().emplace(
          box_of(member(piece, "dest"), size, numbers_of(member(rank, "shard_shape"))), whole);
      for (size_t d = 0; d < size.size(); ++d) {
        if (size[d] != shape[d]) dims.insert(d);
      }
    }
  }
  if (dims.size() > 1) fail(Fault::kInvalid, "its affine map cuts it in several dimensions");
  if (dims.empty() && std::ranges::none_of(ranks, [](const auto& boxes) { return boxes.empty(); }))
    return std::nullopt;
  const size_t dim = dims.empty() ? 0 : *dims.begin();
  std::vector<Spans> spans;
  int64_t end = 0;
  bool in_order = true;
  for (const auto& boxes : ranks) {
    spans.emplace_back();
    for (const auto& [local, whole] : boxes) {
      if (dim >= shape.size()) fail(Fault::kInvalid, "its affine map gives it to only some ranks");
      spans.back().push_back({whole.offset[dim], whole.shape[dim]});
      in_order = in_order && std::exchange(end, whole.end(dim)) == whole.offset[dim];
    }
  }
  return fmt::format(" dim={}{}", dim, in_order ? "" : ranges_option(spans));
}

class RecordReader {
 public:
  RecordReader(const Node& record, const Described& model) : record_(record), model_(model) {}

  std::string run() && {
    constexpr double kNewestVersion = 0.4;
    version_ = std::strtod(member(record_, "universal_checkpoint_version").text.c_str(), nullptr);
    if (version_ > kNewestVersion || member(member(record_, "affine_map"), "version").integer() > 1)
      refuse("*", "universal_checkpoint_info is of a later version than this Shardkeep knows");
    for (const auto& [pattern, why] :
         member(record_, "autotp_unsupported_parameter_patterns").members) {
      add(pattern.text.empty() ? why : Node::string(pattern.text), [&, &why = why](
                                                                       const std::string& own) {
        refuse(own, "AutoTP has recorded it as not convertible: " + why.as_string().value_or(""));
      });
    }
    for (const auto& [pattern, map] : member(member(record_, "affine_map"), "params").members) {
      add(Node::string(pattern.text), [&, &map = map](const std::string& own) {
        const auto options = split_by_map(map);
        text_ += options ? fmt::format("split {}{}\n", own, *options)
                         : fmt::format("replicate {}\n", own);
        mapped_.insert(own);
      });
    }
    add_list("tp_replicated_parameter_patterns", "replicate", "");
    add_list("parameter_to_average_patterns", "average", "");
    add_list("parameter_with_2_sub_params_cat_dim_0", "split", " sections=1,1");
    for (const auto& [unused, entry] : member(record_, "parameter_with_sub_params").members) {
      for (const auto& [key, pattern] : member(entry, "patterns").members) {
        add(pattern, [&, &entry = entry, &pattern = pattern](const std::string& own) {
          text_ += fmt::format("split {}{}\n", own,
                               sub_parameters(entry, pattern.as_string().value_or("")));
        });
      }
    }
    add_list("parameter_with_row_parallelism_patterns", "split", " dim=1");
    const auto size = member(record_, "original_vocab_size").integer();
    add_list("vocabulary_parameter_patterns", "pad",
             size > 0 ? fmt::format(" size={}", size.value_or(0)) : " size=vocab_size");
    mapped_.clear();
    add_list("pipeline_replicated_parameter_patterns", "tie", "");
    if (text_.empty() && model_.tp == 1) return "";
    for (const std::string& buffer : model_.buffers)
      text_ += fmt::format("replicate {} optional\n", literal_pattern(escape_key(buffer)));
    return refusals_ + text_ + "split * default\n";
  }

 private:
  void refuse(const std::string& pattern, std::string_view why) {
    if (model_.tp > 1) refusals_ += fmt::format("refuse {}  # {}\n", pattern, printable(why));
  }

  // DeepSpeed anchors its expressions at the start only.
  std::string pattern_for(std::string regex) const {
    std::string name;
    if (RE2::FullMatch(regex, R"(\^((?:\w|\\\.)+)\$)", &name)) {
      std::erase(name, '\\');
      return name;
    }
    const bool is_bare = RE2::FullMatch(regex, R"((\w|\\?\.)+)");
    RE2::GlobalReplace(&regex, R"(\\? )", R"(\\x20)");
    RE2::GlobalReplace(&regex, R"(\\Z)", R"(\\z)");
    if (printable(regex) != regex) fail(Fault::kInvalid, "a pattern has a control character");
    std::string anchored = fmt::format(
        fmt::runtime(regex.find('|') == std::string::npos ? "re:{}.*" : "re:({}).*"), regex);
    const Pattern pattern(anchored, {});
    // BigScience's early records have just the ends of names.
    const auto matches = [&](const std::string& parameter) {
      return pattern.match(parameter).has_value();
    };
    if (!is_bare || std::ranges::any_of(model_.parameters, matches)) return anchored;
    return fmt::format(R"(re:.*\.{})", regex);
  }

  template <typename Write>
  void add(const Node& regex, const Write& write) {
    std::string pattern = "*";
    try {
      const auto text = regex.as_string();
      if (!text) fail(Fault::kInvalid, "a pattern is no text");
      pattern = pattern_for(*text);
      if (!mapped_.contains(pattern)) write(pattern);
    } catch (const Error& error) {
      refuse(pattern, fmt::format("in universal_checkpoint_info, {}", error.what()));
    }
  }

  void add_list(const char* key, std::string_view verb, const std::string& options) {
    for (const auto& [unused, regex] : member(record_, key).members)
      add(regex, [&](const std::string& pattern) {
        text_ += fmt::format("{} {}{}\n", verb, pattern, options);
      });
  }

  std::string sub_parameters(const Node& entry, const std::string& regex) const {
    const std::vector<tree::Member>& shape = member(entry, "shape").members;
    int64_t dim = number_in(member(entry, "partition_dim"));
    if (dim < 0) dim += std::ssize(shape);
    if (dim < 0 || dim >= std::ssize(shape)) fail(Fault::kInvalid, "partition_dim is out of range");
    Dims view;
    Dims sections;
    for (const auto& [unused, size] : shape) {
      const bool is_cut = std::ssize(view) == dim;
      const Dims parts = size.form == Node::kValue ? Dims{number_in(size)} : numbers_of(size);
      view.push_back(std::accumulate(parts.begin(), parts.end(), int64_t{0}, checked_add));
      if (is_cut) sections = parts;
      if (!is_cut || size.form != Node::kValue || version_ >= 0.4) continue;
      // Then it is the number of equal parts.
      if (parts[0] < 1 || parts[0] > 1024)
        fail(Fault::kInvalid, "it has {} sub-parameters", parts[0]);
      sections = Dims::filled(static_cast<size_t>(parts[0]), 1);
      view.back() = -1;
    }
    if (sections.empty() || std::ranges::min(sections) < 1 || std::ranges::min(view) < -1)
      fail(Fault::kInvalid, "the shape of its sub-parameters is not positive");
    const std::string viewed = std::ranges::count(view, -1) > 1 ? "" : " view=" + listed(view);
    if (version_ < 0.4 && sections.size() == 1) return fmt::format(" dim={}{}", dim, viewed);
    if (version_ < 0.4) return fmt::format(" dim={} sections={}{}", dim, listed(sections), viewed);
    std::vector<Spans> ranks;
    int64_t end = 0;
    for (const auto& [unused, section] :
         member(member(record_, "sub_param_shard_widths"), regex).members) {
      const Dims widths = numbers_of(section);
      ranks.resize(std::max(ranks.size(), widths.size()));
      for (size_t rank = 0; rank < widths.size(); ++rank) {
        if (widths[rank] < 0) fail(Fault::kInvalid, "a width is negative");
        ranks[rank].push_back({std::exchange(end, checked_add(end, widths[rank])), widths[rank]});
      }
    }
    if (ranks.empty()) fail(Fault::kInvalid, "its sub_param_shard_widths are missing");
    return fmt::format(" dim={}{}{}", dim, ranges_option(ranks), viewed);
  }

  const Node& record_;
  const Described& model_;
  double version_ = 0;
  std::string refusals_;
  std::string text_;
  std::set<std::string> mapped_;  // The patterns that have an affine map, which says it all.
};

}  // namespace

std::optional<GuideText> guide_of(const Node& record, const Described& model) {
  std::string text = RecordReader(record, model).run();
  if (text.empty()) return std::nullopt;
  return GuideText{std::move(text), "the guide in universal_checkpoint_info"};
}

}  // namespace shardkeep::deepspeed
