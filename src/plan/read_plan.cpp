#include "plan/read_plan.h"

#include <numeric>

#include "base/numbers.h"

namespace shardkeep {
namespace {

// A box on both sides of a copy, with its dimensions in any order.
struct Transfer {
  Dims shape;
  int64_t from;
  Dims from_strides;
  Destination to;
};

// Puts the dimensions in the order of the file, as a transposed piece needs.
void sort_dimensions(Transfer& transfer) {
  for (size_t i = 1; i < transfer.shape.size(); ++i) {
    for (size_t d = i; d > 0 && transfer.from_strides[d - 1] < transfer.from_strides[d]; --d) {
      std::swap(transfer.shape[d - 1], transfer.shape[d]);
      std::swap(transfer.from_strides[d - 1], transfer.from_strides[d]);
      std::swap(transfer.to.strides[d - 1], transfer.to.strides[d]);
    }
  }
}

void add_copies(const Transfer& transfer, std::string_view name, uint32_t source, DType dtype,
                std::vector<Copy>& copies) {
  int64_t extent = 0;
  for (size_t d = transfer.shape.size(); d-- > 0;) {
    if (transfer.shape[d] > 1 && transfer.from_strides[d] < extent) {
      // Slices of this dimension overlap in the file, so no one walk meets them in order.
      Transfer slice = transfer;
      slice.shape[d] = 1;
      for (int64_t i = 0; i < transfer.shape[d]; ++i) {
        add_copies(slice, name, source, dtype, copies);
        slice.from += slice.from_strides[d];
        slice.to.data += slice.to.strides[d];
      }
      return;
    }
    extent += (transfer.shape[d] - 1) * transfer.from_strides[d];
  }
  copies.push_back(
      {name, source, transfer.from, transfer.from + extent + size_of(dtype), transfer.to.data,
       Walk(transfer.shape, transfer.to.strides, transfer.to.dtype, transfer.from_strides, dtype)});
}

// Pieces that are one column wide, and evenly spaced both in their file and in memory, as one
// transfer. Copied one by one, each of their elements would be written to another page.
struct Columns {
  uint32_t source;
  Transfer all;

  // Returns false if `next` is not the next column.
  bool add(uint32_t next_source, const Transfer& next) {
    const auto same_rows = [](const Dims& a, const Dims& b) {
      return std::equal(a.begin(), a.end() - 1, b.begin());
    };
    const int64_t from = next.from - all.from;
    const int64_t to = next.to.data - all.to.data;
    if (next_source != source || from <= 0 || to <= 0 || !same_rows(next.shape, all.shape) ||
        !same_rows(next.from_strides, all.from_strides)) {
      return false;
    }
    int64_t& count = all.shape.back();
    if (count == 1) {
      all.from_strides.back() = from;
      all.to.strides.back() = to;
    } else if (from != count * all.from_strides.back() || to != count * all.to.strides.back()) {
      return false;
    }
    ++count;
    return true;
  }
};

// What orders a copy. Copies are large, and sorting them by their addresses would miss the cache.
struct CopyKey {
  uint32_t source;
  int64_t begin;
  int64_t end;
  const Copy* copy;
};

std::vector<CopyKey> in_file_order(const std::vector<Copy>& copies) {
  std::vector<CopyKey> keys;
  keys.reserve(copies.size());
  size_t sources = 0;
  for (const Copy& copy : copies) {
    keys.push_back({copy.source, copy.begin, copy.end, &copy});
    sources = std::max(sources, size_t{copy.source} + 1);
  }
  if (sources > 8 * keys.size()) {
    std::ranges::sort(keys, {}, [](const CopyKey& k) { return std::pair(k.source, k.begin); });
    return keys;
  }
  // By counting, which leaves few to sort in each file.
  std::vector<size_t> ends(sources + 1);
  for (const CopyKey& key : keys) ++ends[key.source + 1];
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  std::vector<CopyKey> ordered(keys.size());
  for (const CopyKey& key : keys) ordered[ends[key.source]++] = key;
  size_t begin = 0;
  for (const size_t end : ends) {
    std::ranges::sort(std::span(ordered).subspan(begin, end - begin), {}, &CopyKey::begin);
    begin = end;
  }
  return ordered;
}

}  // namespace

int64_t Copy::count_before(int64_t offset) const {
  if (offset <= begin) return 0;
  if (offset >= end) return walk.size();
  int64_t low = 0;
  int64_t high = walk.size();
  while (low < high) {
    const int64_t middle = std::midpoint(low, high);
    if (begin + walk.from_offset(middle) < offset) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

void plan_copies(std::string_view name, const Item& item, const Box& box, const Destination& to,
                 std::vector<Copy>& copies) {
  if (box.volume() == 0) return;
  const auto plan = [&](uint32_t source, Transfer& transfer) {
    sort_dimensions(transfer);
    add_copies(transfer, name, source, item.spec->dtype, copies);
  };
  std::optional<Columns> columns;
  item.pieces(box, [&](const Piece& piece) {
    const auto common = intersect(piece.box, box);
    if (!common) return;
    Transfer transfer{
        common->shape,
        piece.offset + offset_of(common->offset, piece.box.offset, piece.strides),
        piece.strides,
        {to.data + offset_of(common->offset, box.offset, to.strides), to.strides, to.dtype}};
    if (box.shape.size() < 2 || common->shape.back() > 1 || box.shape.back() == 1)
      return plan(piece.source, transfer);
    if (columns && columns->add(piece.source, transfer)) return;
    if (columns) plan(columns->source, columns->all);
    columns = Columns{piece.source, std::move(transfer)};
  });
  if (columns) plan(columns->source, columns->all);
}

std::vector<ReadTask> plan_reads(const std::vector<Copy>& copies, int64_t unit,
                                 int64_t task_bytes) {
  std::vector<ReadTask> tasks;
  for (const CopyKey& key : in_file_order(copies)) {
    const int64_t begin = round_down(key.begin, unit);
    const int64_t end = round_up(key.end, unit);
    if (tasks.empty() || tasks.back().source != key.source || tasks.back().end < begin) {
      tasks.push_back({key.source, begin, begin, {}});
    }
    while (tasks.back().end < end) {
      ReadTask& last = tasks.back();
      last.end = std::min(end, round_down(last.begin, task_bytes) + task_bytes);
      if (last.end < end) tasks.push_back({last.source, last.end, last.end, {}});
    }
    for (auto task = tasks.rbegin();
         task != tasks.rend() && task->source == key.source && task->end > begin; ++task) {
      if (task->begin < end) task->copies.push_back(key.copy);
    }
  }
  return tasks;
}

}  // namespace shardkeep
