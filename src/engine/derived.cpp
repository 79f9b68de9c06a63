#include "engine/derived.h"

#include <cstring>

#include "engine/compare.h"
#include "engine/read.h"
#include "kernels/cast.h"
#include "tensor/items.h"

namespace shardkeep {
namespace {

struct Formula {
  Spec spec;
  Deriver::Compute compute;
  int64_t step;  // In elements.
};

// Shows a computed tensor as a dense file.
class ComputedFile : public ReadFile {
 public:
  ComputedFile(const Sources& sources, std::shared_ptr<const Formula> formula)
      : sources_(sources), formula_(std::move(formula)) {}

  int64_t size() const override { return formula_->spec.bytes(); }

  void read(int64_t offset, std::span<std::byte> out) const override {
    const int64_t item = size_of(formula_->spec.dtype);
    const int64_t begin = offset / item;
    const int64_t end = ceil_div(offset + std::ssize(out), item);
    const bool is_aligned =
        reinterpret_cast<uintptr_t>(out.data()) % static_cast<size_t>(item) == 0;
    if (is_aligned && (end - begin) * item == std::ssize(out))
      return compute(begin, end, out.data());
    if (out.empty()) return;
    std::vector<std::byte> bytes(static_cast<size_t>((end - begin) * item));
    compute(begin, end, bytes.data());
    std::memcpy(out.data(), bytes.data() + (offset % item), out.size());
  }

 private:
  void compute(int64_t begin, int64_t end, std::byte* to) const {
    const auto& [spec, function, step] = *formula_;
    for (Region part{Box::whole(spec.shape), begin, begin}; part.end < end; part.begin = part.end) {
      part.end = std::min(end, round_up(part.begin + 1, step));
      const auto bytes = static_cast<size_t>(part.size() * size_of(spec.dtype));
      function(sources_, part, {to, bytes});
      to += bytes;
    }
  }

  const Sources& sources_;
  std::shared_ptr<const Formula> formula_;
};

template <typename Real>
Deriver::Compute mean_of(const std::string& name, const std::vector<Item>& items, DType wide) {
  return [=](const Sources& sources, const Region& region, std::span<std::byte> out) {
    std::vector<Real> sum(static_cast<size_t>(region.size()));
    std::vector<Real> term(sum.size());
    for (const Item& item : items) {
      read_region(sources, name, item, region, wide, reinterpret_cast<std::byte*>(term.data()));
      std::ranges::transform(sum, term, sum.begin(), std::plus());
    }
    for (Real& number : sum) number /= static_cast<Real>(items.size());
    cast(out.data(), items[0].spec->dtype, reinterpret_cast<const std::byte*>(sum.data()), wide,
         region.size());
  };
}

bool agree_in(const Sources& sources, const std::vector<Item>& items, const Region& region) {
  std::vector<Pair> pairs;
  for (const Item& other : std::span(items).subspan(1))
    pairs.push_back({"a copy", {&sources, items.data()}, {&sources, &other}, region});
  return std::ranges::all_of(compare(pairs, {1, 4 * kMiB, {}, {}}),
                             [](const Mismatch& found) { return found.count == found.both_nan; });
}

}  // namespace

Item Deriver::computed(const Spec& spec, const Compute& compute, int64_t step) {
  if (!is_remote_) is_remote_ = sources_.is_remote();
  // Each read of an input from remote storage is a request.
  if (*is_remote_) step = round_up(2 * kMiB, step);
  const auto formula =
      std::make_shared<Formula>(Formula{spec, compute, step / size_of(spec.dtype)});
  return add_source(spec, [formula](const Sources& sources) {
    return std::make_unique<ComputedFile>(sources, formula);
  });
}

Item Deriver::add_source(const Spec& spec, Source::Computation computation) {
  Source source{"", "a computed tensor", spec.bytes()};
  source.computation = std::move(computation);
  sources_.files.push_back(source);
  if (shared_) shared_->files.push_back(source);
  return tensor_item(spec, static_cast<uint32_t>(sources_.files.size() - 1), 0,
                     dense_strides(spec.shape, size_of(spec.dtype)));
}

Item Deriver::average(const std::string& name, const std::vector<Item>& items) {
  const Spec& spec = *items.at(0).spec;
  return computed(spec, spec.dtype == DType::kFloat64
                            ? mean_of<double>(name, items, DType::kFloat64)
                            : mean_of<float>(name, items, DType::kFloat32));
}

Item Deriver::zeros(const Spec& spec) {
  return computed(spec, [](const Sources&, const Region&, std::span<std::byte> out) {
    std::ranges::fill(out, std::byte{0});
  });
}

Item Deriver::in_dtype(const std::string& name, const Item& item, DType dtype) {
  if (item.spec->dtype == dtype) return item;
  Spec spec = *item.spec;
  spec.dtype = dtype;
  return computed(spec,
                  [=](const Sources& sources, const Region& region, std::span<std::byte> out) {
                    read_region(sources, name, item, region, dtype, out.data());
                  });
}

Item Deriver::constant(const Spec& spec, std::string bytes) {
  return add_source(spec, [held = std::make_shared<const std::string>(std::move(bytes))](
                              const Sources&) { return file_in_memory(held); });
}

Item Deriver::checked(const std::vector<Item>& copies, const std::string& complaint) {
  const Item& first = copies.at(0);
  if (std::ranges::all_of(copies, [&](const Item& copy) { return copy.same_as(first); }))
    return first;
  if (!shared_) shared_ = std::make_shared<Sources>(sources_);
  std::vector<StoredBox> boxes;
  if (first.spec->bytes() > 0) first.boxes([&](const StoredBox& box) { boxes.push_back(box); });
  const auto finder = [=, sources = shared_](const Box& wanted, const PieceVisitor& visit) {
    if (!agree_in(*sources, copies, Region::of(wanted))) throw Error(Fault::kDamaged, complaint);
    copies[0].pieces(wanted, visit);
  };
  return tensor_item(*first.spec, finder, std::move(boxes));
}

bool Deriver::are_equal(const std::vector<Item>& items) const {
  constexpr int64_t kStart = 1024;
  const Spec& spec = *items.at(0).spec;
  const Box whole = Box::whole(spec.shape);
  const int64_t start = std::min(kStart, whole.volume());
  return std::ranges::all_of(items,
                             [&](const Item& i) { return same_kind_dtype_shape(*i.spec, spec); }) &&
         agree_in(sources_, items, {whole, 0, start}) &&
         agree_in(sources_, items, {whole, start, whole.volume()});
}

}  // namespace shardkeep
