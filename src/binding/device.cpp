// A device whose copies a framework makes, in Python.
#include "binding/binding.h"

namespace shardkeep::binding {
namespace {

uintptr_t number_of(const std::byte* address) { return reinterpret_cast<uintptr_t>(address); }

nb::tuple tuple_of(const Dims& dims, int64_t unit = 1) {
  nb::list numbers;
  for (const int64_t number : dims) numbers.append(number / unit);
  return nb::tuple(numbers);
}

// The batches as a list of shardkeep.adapters.DeviceCopy.
nb::list list_of(std::span<const Device::Batch> batches) {
  nb::list all;
  for (const auto& [host, bytes, views] : batches) {
    nb::list parts;
    for (const StridedView& view : views) {
      parts.append(nb::make_tuple(number_of(view.data), view.item, tuple_of(view.shape),
                                  tuple_of(view.strides, view.item)));
    }
    all.append(nb::make_tuple(number_of(host), bytes, parts));
  }
  return all;
}

class PythonDevice : public Device {
 public:
  explicit PythonDevice(nb::object device) : device_(share(std::move(device))) {}

  Landing start(Way way, std::span<const Batch> batches) override {
    const auto landing = call_python(Fault::kIo, [&] {
      return share(way == Way::kDigest ? device_->attr("digest")(list_of(batches))
                                       : device_->attr("start")(way == Way::kUp, list_of(batches)));
    });
    return [landing] { call_python(Fault::kIo, [&] { (*landing)(); }); };
  }

  std::shared_ptr<std::byte> allocate(int64_t size) override {
    return call_python(Fault::kIo, [&] {
      const nb::object found = device_->attr("allocate")(size);  // (owner, address)
      // NOLINTNEXTLINE(performance-no-int-to-ptr): frameworks give addresses as numbers.
      auto* const data = reinterpret_cast<std::byte*>(nb::cast<uintptr_t>(found[1]));
      return std::shared_ptr<std::byte>(share(found[0]), data);
    });
  }

  Pinner pinner() override {
    const auto pin = call_python(Fault::kIo, [&] { return share(device_->attr("pinner")()); });
    return [pin](std::span<std::byte> memory, std::shared_ptr<void> owner) -> Pinning {
      using Owner = std::shared_ptr<void>;
      const auto pinning = call_python(Fault::kIo, [&] {
        const nb::capsule keeper(new Owner(std::move(owner)),
                                 [](void* kept) noexcept { delete static_cast<Owner*>(kept); });
        return share((*pin)(number_of(memory.data()), memory.size(), keeper));
      });
      return [pinning] { call_python(Fault::kIo, [&] { (*pinning)(); }); };
    };
  }

  int numa_node() override {
    return call_python(Fault::kIo, [&] { return nb::cast<int>(device_->attr("numa_node")()); });
  }

  bool must_repeat_uploads() override {
    return call_python(Fault::kIo,
                       [&] { return nb::cast<bool>(device_->attr("must_repeat_uploads")()); });
  }

 private:
  std::shared_ptr<nb::object> device_;
};

}  // namespace

std::shared_ptr<Device> device_for(nb::object device) {
  return std::make_shared<PythonDevice>(std::move(device));
}

}  // namespace shardkeep::binding
