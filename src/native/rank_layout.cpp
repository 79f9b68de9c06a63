#include "native/rank_layout.h"

#include "base/json.h"
#include "encoding/safetensors_header.h"

namespace shardkeep::native {
namespace {

// A whole tensor has its name; any other box has "<name>/@[0:4, 8:16]".
std::string key_of(const std::string& name, const Box& box, const Dims& shape) {
  if (box.shape == shape && name != safetensors::kMetadataKey) return name;
  return name + "/@" + to_string(box);
}

struct FileBuilder {
  safetensors::HeaderWriter header{{{safetensors::kRoleKey, safetensors::kPiecesRole}}};
  std::vector<ImageBox> boxes;
};

// The rank's boxes of the family's first member, and how far apart the members lie.
int64_t first_boxes(const Index& index, const Offsets& offsets, size_t f, int rank,
                    std::vector<ImageBox>& boxes) {
  const Family& family = index.families[f];
  int64_t stride = 0;
  for (size_t r = 0; r < family.runs.size(); ++r) {
    const PartRun& run = family.runs[r];
    for (int i = run.part_of(rank).value_or(run.count); i < run.count && run.rank(i) == rank; ++i) {
      PartOffset at = offsets.of(f, r, i);
      stride = at.stride;
      for_each_box(run.region(i), [&](const Box& box) {
        at.first += boxes.emplace_back(ImageBox{0, box, family.spec.dtype, at.first}).bytes();
      });
    }
  }
  return stride;
}

bool has_part(const Family& family, int rank) {
  return std::ranges::any_of(family.runs,
                             [&](const PartRun& run) { return run.part_of(rank).has_value(); });
}

}  // namespace

RankLayout layout_of(const Index& index, const Offsets& offsets, int rank) {
  RankLayout layout;
  std::map<int, FileBuilder> files;
  for (size_t f = 0; f < index.families.size(); ++f) {
    const Family& family = index.families[f];
    if (family.spec.kind == Kind::kValue && has_part(family, rank)) {
      layout.values.insert(layout.values.end(), family.members.begin(), family.members.end());
    }
    if (family.spec.kind != Kind::kTensor) continue;
    std::vector<ImageBox> boxes;
    const int64_t stride = first_boxes(index, offsets, f, rank, boxes);
    for (const uint32_t member : family.members) {
      for (ImageBox& box : boxes) {
        FileBuilder& file = files[family.file];
        box.id = member;
        file.header.add(key_of(index.names[member], box.box, family.spec.shape), box.dtype,
                        box.box.shape);
        file.boxes.push_back(box);
        box.offset += stride;
      }
    }
  }
  for (auto& [number, file] : files) {
    layout.files.push_back({number, {file.header.finish(), std::move(file.boxes)}});
  }
  return layout;
}

void append_value(std::string& lines, std::string_view name, std::string_view json) {
  lines += json_string(name) + '\t';
  // In JSON, a line break can only be white space.
  std::ranges::replace_copy(json, std::back_inserter(lines), '\n', ' ');
  lines += '\n';
}

}  // namespace shardkeep::native
