#include "cli/html.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/text.h"

namespace shardkeep::cli {
namespace {

// Where the boxes of a tensor lie in its picture. Of more than two dimensions, it shows the first
// two that are cut, at index 0 of the others.
class Plane {
 public:
  explicit Plane(const CutPattern& pattern) : shape_(pattern.shape), dims_(shape_.size()) {
    std::iota(dims_.begin(), dims_.end(), 0);
    std::ranges::stable_partition(dims_, [&](size_t d) {
      return std::ranges::any_of(
          pattern.boxes, [&](const KeptBox& kept) { return kept.box.shape[d] < shape_[d]; });
    });
    dims_.resize(std::min<size_t>(dims_.size(), 2));
    std::ranges::sort(dims_);
    if (dims_.size() < 2) return;
    // Not to scale, or an embedding would be a line.
    const double ratio = static_cast<double>(shape_[dims_[0]]) / static_cast<double>(across());
    height_ = std::clamp(110 * std::sqrt(ratio), 40.0, 150.0);
  }

  static constexpr double kWidth = 220;
  double height() const { return height_; }

  bool shows(const Box& box) const {
    for (size_t d = 0; d < shape_.size(); ++d) {
      if (box.offset[d] > 0 && std::ranges::count(dims_, d) == 0) return false;
    }
    return true;
  }

  struct Extent {
    double start = 0;
    double size = 0;
  };
  Extent x_of(const Box& box) const {
    return dims_.empty() ? Extent{0, kWidth} : scaled(box, dims_.back(), kWidth);
  }
  Extent y_of(const Box& box) const {
    return dims_.size() < 2 ? Extent{0, height_} : scaled(box, dims_[0], height_);
  }

  std::string caption() const {
    if (shape_.size() <= 2) return "";
    return fmt::format("Dimension {} down and {} across, at index 0 of the others. ", dims_[0],
                       dims_[1]);
  }

 private:
  int64_t across() const { return shape_[dims_.back()]; }

  Extent scaled(const Box& box, size_t d, double length) const {
    const double scale = length / static_cast<double>(shape_[d]);
    return {static_cast<double>(box.offset[d]) * scale, static_cast<double>(box.shape[d]) * scale};
  }

  Dims shape_;
  std::vector<size_t> dims_;
  double height_ = 28;
};

}  // namespace

std::string as_html(std::string_view text) {
  std::string html;
  for (const char c : printable(text)) {
    if (std::string_view("<>&\"'").find(c) == std::string_view::npos) {
      html += c;
    } else {
      html += fmt::format("&#{};", static_cast<int>(c));
    }
  }
  return html;
}

std::string color_of(size_t number) {
  return fmt::format("hsl({} 60% 72%)", (210 + number * 137) % 360);
}

std::string picture_of(const CutPattern& pattern, std::span<const Owner> owners) {
  if (pattern.pieces == 0) return "<p>It has no elements.</p>";
  const Plane plane(pattern);
  std::string svg =
      fmt::format(R"(<svg role="img" aria-label="{}" width="{:.0f}" height="{:.0f}">)",
                  count_of(pattern.pieces, "piece"), Plane::kWidth, plane.height());
  for (const auto& [box, number] : pattern.boxes) {
    if (!plane.shows(box)) continue;
    const Owner& owner = owners[number];
    const Plane::Extent x = plane.x_of(box);
    const Plane::Extent y = plane.y_of(box);
    const bool is_roomy = x.size >= 4 && y.size >= 4;
    svg += fmt::format(R"(<rect x="{:.2f}" y="{:.2f}" width="{:.2f}" height="{:.2f}" fill="{}"{}>)"
                       "<title>{}: {}</title></rect>",
                       x.start, y.start, x.size, y.size, color_of(number),
                       is_roomy ? R"( class="edge")" : "", as_html(owner.label), to_string(box));
    if (owner.rank && x.size >= 26 && y.size >= 12) {
      svg += fmt::format(R"(<text x="{:.1f}" y="{:.1f}">{}</text>)", x.start + x.size / 2,
                         y.start + y.size / 2, *owner.rank);
    }
  }
  std::string caption = plane.caption();
  if (std::ssize(pattern.boxes) < pattern.pieces)
    caption += fmt::format("Only {} are drawn.", count_of(std::ssize(pattern.boxes), "piece"));
  return svg + "</svg>" + (caption.empty() ? "" : "<p>" + caption + "</p>");
}

}  // namespace shardkeep::cli
