#include "shardkeep/checkpoint.h"

#include <unordered_map>

#include "api/state.h"
#include "base/text.h"
#include "catalog/reading.h"
#include "open/formats.h"
#include "save/save.h"

namespace shardkeep::v1 {

void save(const std::string& path, const State& state, const SaveOptions& options) {
  guarded([&] {
    const auto group = to_core(options.group);
    std::string place;
    run_collectively(*group, "save", [&] { place = absolute_path(path); });
    Described described(state, group->rank());
    core::save(posix_store(), place, *group, described.source(),
               options.overwrite ? Replace::kYes : Replace::kNo, IoOptions{.threads = 0});
  });
}

Loaded load(const std::string& path, const State& state, const LoadOptions& options) {
  return guarded([&] {
    const auto group = to_core(options.group);
    core::LoadOptions how;
    how.strict = options.strict;
    how.io.threads = 0;
    how.log = to_core(options.warn);
    std::string place;
    run_collectively(*group, "load", [&] {
      place = absolute_path(path);
      how.guide_options = guide_options_for(options.guide);
    });
    Described described(state, group->rank());
    core::Loaded loaded = core::load(posix_store(), place, *group, described.receiver(), how);
    return Loaded{loaded.step, std::move(loaded.missing), std::move(loaded.unused)};
  });
}

struct Checkpoint::Impl {
  struct Found {
    Item item;
    size_t position = 0;  // In `tensors`, if it is one.
  };

  explicit Impl(core::Checkpoint checkpoint) : opened(std::move(checkpoint)) {
    for (Listed& listed : list_items(opened.catalog, opened.world_size)) {
      const Spec& spec = *listed.item.spec;
      by_name[listed.name] = {listed.item, tensors.size()};
      if (spec.kind == Kind::kTensor) {
        tensors.push_back({std::move(listed.name), static_cast<DType>(spec.dtype),
                           Dims(spec.shape.begin(), spec.shape.end())});
      } else {
        value_names.push_back(std::move(listed.name));
      }
    }
  }

  const Found& find(const std::string& name, Kind kind) const {
    const auto found = by_name.find(name);
    if (found != by_name.end() && found->second.item.spec->kind == kind) return found->second;
    std::string why;
    if (found != by_name.end()) why = ", as that is " + to_string(*found->second.item.spec);
    for (const LeftOut& out : opened.left_out) {
      if (out.name == name) why = ", as " + out.why;
    }
    fail(Fault::kNotFound, "{} has no {} {}{}", quote(opened.path),
         kind == Kind::kTensor ? "tensor" : "value", quote(name), why);
  }

  core::Checkpoint opened;
  std::vector<TensorInfo> tensors;
  std::vector<std::string> value_names;
  std::unordered_map<std::string, Found> by_name;
};

Checkpoint::Checkpoint(const std::string& path, const OpenOptions& options) {
  guarded([&] {
    impl_ = std::make_shared<Impl>(
        open_checkpoint(posix_store(), absolute_path(path), guide_options_for(options.guide)));
    const Log log = to_core(options.warn);
    for (const Note& note : impl_->opened.notes) log(Level::kWarning, note.text);
  });
}

const std::string& Checkpoint::format() const { return impl_->opened.format; }
std::optional<int64_t> Checkpoint::step() const { return impl_->opened.step; }
const std::vector<TensorInfo>& Checkpoint::tensors() const { return impl_->tensors; }
const std::vector<std::string>& Checkpoint::value_names() const { return impl_->value_names; }

const TensorInfo& Checkpoint::tensor(const std::string& name) const {
  return impl_->tensors[guarded([&] { return impl_->find(name, Kind::kTensor).position; })];
}

std::string Checkpoint::value(const std::string& name) const {
  return guarded([&] { return impl_->find(name, Kind::kValue).item.json(); });
}

void Checkpoint::read(const std::string& name, const Box& box, DType dtype,
                      std::span<std::byte> to) const {
  guarded([&] {
    const Item& item = impl_->find(name, Kind::kTensor).item;
    const Spec& stored = *item.spec;
    const core::Box part = to_core(box);
    const core::DType wanted = to_core(dtype);
    if (!lies_within(part, stored.shape)) {
      fail(Fault::kInvalid, "a box of shape {} at {} does not lie within {}, of shape {}",
           to_string(part.shape), to_string(part.offset), quote(name), to_string(stored.shape));
    }
    if (wanted != stored.dtype && !(is_float(wanted) && is_float(stored.dtype))) {
      fail(Fault::kInvalid, "{} is {}, not {}; only floating-point types are cast", quote(name),
           name_of(stored.dtype), name_of(wanted));
    }
    if (const int64_t size = part.volume() * core::size_of(wanted); size != std::ssize(to)) {
      fail(Fault::kInvalid, "{} of {} takes {} bytes as {}, but the buffer has {}", to_string(part),
           quote(name), size, name_of(wanted), to.size());
    }
    if (to.empty()) return;
    read_part(impl_->opened, name, item, part, wanted, to.data(),
              IoOptions{.threads = default_threads()});
  });
}

}  // namespace shardkeep::v1
