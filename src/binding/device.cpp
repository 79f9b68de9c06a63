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

// Each is its address on the host, its size, and of each strip: the address, the item's size, the
// shape, and the strides in items.
nb::list list_of(std::span<const Device::Batch> batches) {
  nb::list all;
  for (const auto& [host, bytes, views] : batches) {
    nb::list parts;
    for (const StridedView& strip : views) {
      parts.append(nb::make_tuple(number_of(strip.data), strip.item, tuple_of(strip.shape),
                                  tuple_of(strip.strides, strip.item)));
    }
    all.append(nb::make_tuple(number_of(host), bytes, parts));
  }
  return all;
}

class PythonDevice : public Device {
 public:
  explicit PythonDevice(nb::object devices) : devices_(share(std::move(devices))) {}

  Landing start(Way way, std::span<const Batch> batches) override {
    const auto landing = call_python(Fault::kIo, [&] {
      return share(devices_->attr("start")(way == Way::kUp, list_of(batches)));
    });
    return [landing] { call_python(Fault::kIo, [&] { (*landing)(); }); };
  }

  std::shared_ptr<std::byte> allocate(int64_t size) override {
    return call_python(Fault::kIo, [&] {
      const nb::object found = devices_->attr("allocate")(size);  // Its owner and its address.
      // NOLINTNEXTLINE(performance-no-int-to-ptr): frameworks give addresses as numbers.
      auto* const data = reinterpret_cast<std::byte*>(nb::cast<uintptr_t>(found[1]));
      return std::shared_ptr<std::byte>(share(found[0]), data);
    });
  }

  Pinner pinner() override {
    const auto pin = call_python(Fault::kIo, [&] { return share(devices_->attr("pinner")()); });
    return [pin](std::span<std::byte> memory) -> std::shared_ptr<void> {
      return call_python(Fault::kIo, [&] {
        nb::object pinned = (*pin)(number_of(memory.data()), memory.size());
        return pinned.is_none() ? nullptr : share(std::move(pinned));
      });
    };
  }

 private:
  std::shared_ptr<nb::object> devices_;
};

}  // namespace

std::shared_ptr<Device> device_for(nb::object devices) {
  return std::make_shared<PythonDevice>(std::move(devices));
}

}  // namespace shardkeep::binding
