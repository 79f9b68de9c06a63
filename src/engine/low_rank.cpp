#include "engine/low_rank.h"

#include <cmath>
#include <cstring>
#include <list>

#include "base/mutex.h"
#include "engine/read.h"
#include "kernels/cast.h"
#include "kernels/isa.h"
#include "tensor/views.h"

namespace shardkeep {

constexpr int64_t kLineFloats = 16;

// Zeroed floats that begin at a cache line.
class AlignedFloats {
 public:
  explicit AlignedFloats(int64_t count) : room_(static_cast<size_t>(count + kLineFloats)) {}
  float* data() { return room_.data() + skipped(); }
  const float* data() const { return room_.data() + skipped(); }
  int64_t bytes() const { return static_cast<int64_t>(room_.size() * sizeof(float)); }

 private:
  size_t skipped() const {
    return (-reinterpret_cast<uintptr_t>(room_.data()) / sizeof(float)) % kLineFloats;
  }

  std::vector<float> room_;
};

namespace {

std::byte* bytes_at(float* floats) { return reinterpret_cast<std::byte*>(floats); }

// Reads whole rows of a matrix, densely.
void read_rows(const Sources& sources, const std::string& name, const Item& matrix, int64_t first,
               int64_t count, DType dtype, std::byte* to) {
  const Box box{{first, 0}, {count, matrix.spec->shape[1]}};
  read_box(sources, name, matrix, box, dtype, to, IoOptions::serial());
}

}  // namespace

// The right factors that were used last, in the layout of `Kernels::add_product`. Every row of a
// weight needs all of its right factor.
class LowRankAdder::Panels {
 public:
  std::shared_ptr<const AlignedFloats> of(const Sources& sources, const std::string& name,
                                          const Item& right) {
    if (auto found = find(right)) return found;
    const int64_t rank = right.spec->shape[0];
    const int64_t columns = right.spec->shape[1];
    const auto panels = std::make_shared<AlignedFloats>(rank * round_up(columns, kPanelColumns));
    std::vector<float> dense(static_cast<size_t>(rank * columns));
    read_rows(sources, name, right, 0, rank, DType::kFloat32, bytes_at(dense.data()));
    for (int64_t column = 0; column < columns; column += kPanelColumns) {
      for (int64_t k = 0; k < rank; ++k) {
        std::copy_n(dense.data() + (k * columns) + column,
                    std::min(kPanelColumns, columns - column),
                    panels->data() + (column * rank) + (k * kPanelColumns));
      }
    }
    keep(right, panels);
    return panels;
  }

 private:
  struct Kept {
    Item right;
    std::shared_ptr<const AlignedFloats> panels;
  };

  std::shared_ptr<const AlignedFloats> find(const Item& right) {
    const MutexLock lock(mutex_);
    const auto found =
        std::ranges::find_if(kept_, [&](const Kept& kept) { return kept.right.same_as(right); });
    if (found == kept_.end()) return nullptr;
    kept_.splice(kept_.begin(), kept_, found);
    return found->panels;
  }

  void keep(const Item& right, const std::shared_ptr<const AlignedFloats>& panels) {
    constexpr size_t kMostKept = 12;
    constexpr int64_t kMostBytes = 32 * kMiB;
    const MutexLock lock(mutex_);
    kept_.push_front({right, panels});
    bytes_ += panels->bytes();
    while (kept_.size() > kMostKept || (kept_.size() > 1 && bytes_ > kMostBytes)) {
      bytes_ -= kept_.back().panels->bytes();
      kept_.pop_back();
    }
  }

  Mutex mutex_;
  std::list<Kept> kept_ SK_GUARDED_BY(mutex_);
  int64_t bytes_ SK_GUARDED_BY(mutex_) = 0;
};

class LowRankAdder::Sum {
 public:
  Sum(std::string name, const Item& weight, LowRank change, DType dtype,
      std::shared_ptr<Panels> panels)
      : name_(std::move(name)),
        change_(std::move(change)),
        rows_(change_.left.spec->shape[0]),
        columns_(change_.right.spec->shape[1]),
        weight_(reshaped(weight, {rows_, columns_})),
        dtype_(dtype),
        panels_(std::move(panels)) {
    if (change_.lengths)
      change_.lengths = reshaped(*change_.lengths, {change_.scales_columns ? columns_ : rows_, 1});
  }

  // Whole bands, of about a second-level cache.
  int64_t rows_at_once() const {
    return round_up(ceil_div(512 * kKiB, columns_ * size_of(dtype_)), kBandRows);
  }
  int64_t step() const { return rows_at_once() * columns_ * size_of(dtype_); }

  void compute(const Sources& sources, const Region& region, std::span<std::byte> out) {
    const int64_t first = region.begin / columns_;
    const int64_t count = ceil_div(region.end, columns_) - first;
    const bool scales_rows = change_.lengths && !change_.scales_columns;
    const std::vector<float> lengths =
        scales_rows ? read_lengths(sources, first, count) : std::vector<float>();
    const float* factors = change_.lengths && !scales_rows ? column_factors(sources) : nullptr;
    // The weights may lie in `out` until their rows are done.
    const bool fits = region.size() == count * columns_ && weight_.spec->dtype == dtype_;
    for_each_row(sources, first, count, fits ? out.data() : nullptr, [&](int64_t row, float* sum) {
      if (scales_rows) scale_to(lengths[static_cast<size_t>(row - first)], sum);
      if (factors != nullptr) std::transform(sum, sum + columns_, factors, sum, std::multiplies());
      const int64_t begin = std::max(region.begin, row * columns_);
      const int64_t end = std::min(region.end, (row + 1) * columns_);
      cast(out.data() + ((begin - region.begin) * size_of(dtype_)), dtype_,
           bytes_at(sum + (begin - (row * columns_))), DType::kFloat32, end - begin);
    });
  }

 private:
  int64_t panel_count() const { return ceil_div(columns_, kPanelColumns); }

  // Calls `take(row, sum)` for each row in turn. `room` holds the rows of the weight, or is null.
  template <typename Take>
  void for_each_row(const Sources& sources, int64_t first, int64_t count, std::byte* room,
                    const Take& take) const {
    const DType stored = weight_.spec->dtype;
    const int64_t row_bytes = columns_ * size_of(stored);
    std::unique_ptr<std::byte[]> own;
    if (room == nullptr) own.reset(room = new std::byte[static_cast<size_t>(count * row_bytes)]);
    const int64_t rank = change_.left.spec->shape[1];
    std::vector<float> left(static_cast<size_t>(round_up(count, kBandRows) * rank));
    read_rows(sources, name_, change_.left, first, count, DType::kFloat32, bytes_at(left.data()));
    const auto right = panels_->of(sources, name_, change_.right);
    read_rows(sources, name_, weight_, first, count, stored, room);

    // Rows that lay a power of two apart would compete for the same places in the cache.
    const int64_t stride = (panel_count() * kPanelColumns) + kLineFloats;
    AlignedFloats floats(kBandRows * stride);
    float* const band = floats.data();
    for (int64_t top = 0; top < count; top += kBandRows) {
      const int64_t height = std::min(kBandRows, count - top);
      for (int64_t i = 0; i < height; ++i) {
        cast(bytes_at(band + (i * stride)), DType::kFloat32, room + ((top + i) * row_bytes), stored,
             columns_);
      }
      kernels().add_product(band, stride, left.data() + (top * rank), right->data(), rank,
                            panel_count(), change_.scale);
      for (int64_t i = 0; i < height; ++i) take(first + top + i, band + (i * stride));
    }
  }

  std::vector<float> read_lengths(const Sources& sources, int64_t first, int64_t count) const {
    if (!change_.lengths) return {};
    std::vector<float> lengths(static_cast<size_t>(count));
    read_rows(sources, name_, *change_.lengths, first, count, DType::kFloat32,
              bytes_at(lengths.data()));
    return lengths;
  }

  static float factor_for(float length, double sum_of_squares) {
    return length / static_cast<float>(std::sqrt(sum_of_squares));
  }

  void scale_to(float length, float* row) const {
    std::fill(row + columns_, row + (panel_count() * kPanelColumns), 0.0F);
    const float factor = factor_for(length, kernels().sum_of_squares(row, panel_count()));
    std::transform(row, row + columns_, row, [factor](float value) { return value * factor; });
  }

  // The first call makes a pass over the whole matrix.
  const float* column_factors(const Sources& sources) {
    const MutexLock lock(mutex_);
    if (!column_factors_.empty()) return column_factors_.data();
    std::vector<double> squares(static_cast<size_t>(columns_));
    const auto add_squares = [&](int64_t, const float* sum) {
      for (size_t i = 0; i < squares.size(); ++i) squares[i] += double{sum[i]} * sum[i];
    };
    for (int64_t row = 0; row < rows_; row += rows_at_once())
      for_each_row(sources, row, std::min(rows_at_once(), rows_ - row), nullptr, add_squares);
    std::vector<float> factors = read_lengths(sources, 0, columns_);
    std::ranges::transform(factors, squares, factors.begin(), factor_for);
    column_factors_ = std::move(factors);
    return column_factors_.data();
  }

  std::string name_;
  LowRank change_;
  int64_t rows_;
  int64_t columns_;
  Item weight_;
  DType dtype_;
  std::shared_ptr<Panels> panels_;
  Mutex mutex_;
  std::vector<float> column_factors_ SK_GUARDED_BY(mutex_);
};

LowRankAdder::LowRankAdder(Deriver& deriver)
    : deriver_(deriver), panels_(std::make_shared<Panels>()) {}

Item LowRankAdder::add(const std::string& name, const Item& weight, const LowRank& change,
                       DType dtype) {
  Spec spec = *weight.spec;
  spec.dtype = dtype;
  if (spec.bytes() == 0) return deriver_.zeros(spec);
  const auto sum = std::make_shared<Sum>(name, weight, change, dtype, panels_);
  return deriver_.computed(spec, std::bind_front(&Sum::compute, sum), sum->step());
}

}  // namespace shardkeep
