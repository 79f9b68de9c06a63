#include "formats/deepspeed/flat.h"

#include "tensor/items.h"

namespace shardkeep::deepspeed {

FlatLayout FlatLayout::joined(std::vector<Shaped> parameters, int64_t ranks, const Dims& gaps) {
  FlatLayout layout;
  for (size_t i = 0; i < parameters.size(); ++i) {
    layout.starts_.push_back(layout.total_);
    const int64_t gap = i < gaps.size() ? gaps[i] : 0;
    layout.total_ = checked_add(layout.total_, checked_add(volume(parameters[i].shape), gap));
  }
  layout.partition_size_ = checked_mul(2, ceil_div(layout.total_, 2 * ranks));
  layout.parameters_ = std::move(parameters);
  return layout;
}

FlatLayout FlatLayout::sliced(std::vector<Shaped> parameters, int64_t ranks) {
  FlatLayout layout;
  for (const Shaped& parameter : parameters) {
    layout.starts_.push_back(layout.partition_size_);
    layout.partition_size_ =
        checked_add(layout.partition_size_, ceil_div(volume(parameter.shape), ranks));
  }
  layout.parameters_ = std::move(parameters);
  layout.is_sliced_ = true;
  return layout;
}

std::optional<size_t> FlatLayout::find_misfit(const std::vector<torch::View>& partitions) const {
  int64_t left = total_;
  for (size_t rank = 0; rank < partitions.size(); ++rank) {
    const torch::View& view = partitions[rank];
    // Padding at the end may have been trimmed, in full or in part.
    const int64_t least = is_sliced_ ? partition_size_ : std::min(left, partition_size_);
    left -= std::min(left, least);
    if (view.shape.size() != 1 || view.shape[0] < least || view.shape[0] > partition_size_ ||
        view.dtype != partitions[0].dtype) {
      return rank;
    }
  }
  return std::nullopt;
}

std::vector<Item> FlatLayout::items(std::vector<torch::View> partitions) const {
  const auto views = std::make_shared<const std::vector<torch::View>>(std::move(partitions));
  std::vector<Item> items;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const Dims& shape = parameters_[i].shape;
    // Element e is on rank (e + before) / share, at `within` + (e + before) % share.
    const int64_t share =
        is_sliced_ ? ceil_div(volume(shape), std::ssize(*views)) : partition_size_;
    const int64_t before = is_sliced_ ? 0 : starts_[i];
    const int64_t within = is_sliced_ ? starts_[i] : 0;
    const auto finder = [=](const Box& wanted, const PieceVisitor& visit) {
      const Region bounds = flat_bounds(shape, wanted);
      for (int64_t rank = (bounds.begin + before) / share; rank * share < bounds.end + before;
           ++rank) {
        const torch::View& view = (*views)[static_cast<size_t>(rank)];
        const Region region{bounds.box, std::max<int64_t>(0, (rank * share) - before),
                            std::min(volume(shape), ((rank + 1) * share) - before)};
        const int64_t first = within + region.begin + before - (rank * share);
        visit_flat(region, view.source, view.offset + (first * view.strides[0]), view.strides[0],
                   visit);
      }
    };
    items.push_back(tensor_item(tensor_spec(views->at(0).dtype, shape, "torch"), finder));
  }
  return items;
}

std::vector<Item> FlatLayout::unsplit_items(const std::vector<torch::View>& buffers) const {
  const auto is_flat = [&](const torch::View& view) {
    return view.shape.size() == 1 && view.dtype == buffers[0].dtype;
  };
  if (is_sliced_ || !std::ranges::all_of(buffers, is_flat)) return {};
  std::vector<int64_t> used(buffers.size());
  std::vector<Item> items;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const Dims& shape = parameters_[i].shape;
    if (volume(shape) == 0) return {};
    const auto first = static_cast<size_t>(starts_[i] / partition_size_);
    const auto last = static_cast<size_t>((starts_[i] + volume(shape) - 1) / partition_size_);
    for (size_t rank = first; rank <= last; ++rank) {
      if (rank >= used.size() || volume(shape) > buffers[rank].shape[0] - used[rank]) return {};
    }
    torch::View view = buffers[first];
    const int64_t stride = view.strides[0];
    view.offset = checked_add(view.offset, checked_mul(used[first], stride));
    view.shape = shape;
    view.strides = dense_strides(shape, stride);
    items.push_back(view.item());
    for (size_t rank = first; rank <= last; ++rank) used[rank] += volume(shape);
  }
  const auto size = [](const torch::View& view) { return view.shape[0]; };
  return std::ranges::equal(buffers, used, {}, size) ? items : std::vector<Item>{};
}

}  // namespace shardkeep::deepspeed
