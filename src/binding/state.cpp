// Binds a rank's live state.
#include "tensor/state.h"

#include <nanobind/stl/variant.h>

#include "base/text.h"
#include "binding/binding.h"
#include "engine/digest.h"
#include "load/match.h"

namespace shardkeep::binding {
namespace {

using Names = std::vector<std::string_view>;

void bind_shardings(nb::module_& module) {
  nb::class_<Whole>(module, "Whole").def(nb::init<>());
  nb::class_<OnMesh>(module, "OnMesh")
      .def(
          "__init__",
          [](OnMesh* self, const Numbers& shape, std::vector<int> ranks,
             const std::vector<std::pair<int, int64_t>>& placements) {
            new (self) OnMesh{Dims(shape), std::move(ranks), {}};
            for (const auto& [dim, split] : placements) self->placements.push_back({dim, split});
          },
          arg("shape"), arg("ranks"), arg("placements"));
  nb::class_<ByHand>(module, "ByHand")
      .def(
          "__init__",
          [](ByHand* self, const std::vector<std::pair<Numbers, Numbers>>& boxes, int64_t join_dim,
             std::optional<int64_t> flat_start) {
            new (self) ByHand{{}, join_dim, flat_start};
            for (const auto& [offset, shape] : boxes)
              self->boxes.push_back({Dims(offset), Dims(shape)});
          },
          arg("boxes"), arg("join_dim"), arg("flat_start").none());
}

uint32_t add_tensor_layout(State& state, std::string_view name, Scope scope, std::string type,
                           std::string_view dtype, const Numbers& shape, Sharding sharding,
                           const Numbers& local_shape, const Numbers& local_strides,
                           std::string_view training_dtype) {
  Spec spec{Kind::kTensor, scope, {}, Dims(shape), std::move(type)};
  try {
    spec.dtype = parse_dtype(dtype);
    if (!training_dtype.empty() && training_dtype != dtype)
      spec.training_dtype = parse_dtype(training_dtype);
  } catch (const Error& error) {
    fail(error.fault(), "{}: {}", quote(name), error.what());
  }
  return state.add_layout(name, std::move(spec), std::move(sharding), Dims(local_shape),
                          Dims(local_strides));
}

// The layout of a tensor whose boxes lie apart in memory: those of `layouts[i]`, which are ByHand
// and have one spec, start `offsets[i]` bytes from the tensor's address.
uint32_t join_layouts(State& state, const std::vector<uint32_t>& layouts, const Numbers& offsets) {
  LocalLayout joined{state.layouts().at(layouts.at(0)).spec, ByHand{}, {}};
  for (size_t i = 0; i < layouts.size(); ++i) {
    for (LocalRegion local : state.layouts().at(layouts[i]).local_regions) {
      local.offset += offsets.at(i);
      std::get<ByHand>(joined.sharding).boxes.push_back(local.region.box);
      joined.local_regions.push_back(std::move(local));
    }
  }
  return state.adopt_layout(std::move(joined));
}

void add_tensors(State& state, const Names& names, const std::vector<uint32_t>& layouts,
                 const std::vector<uintptr_t>& addresses) {
  for (size_t i = 0; i < names.size(); ++i) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): frameworks give addresses as numbers.
    void* const address = reinterpret_cast<void*>(addresses.at(i));
    state.add_tensor(std::string(names[i]), layouts.at(i), address);
  }
}

}  // namespace

void bind_state(nb::module_& module) {
  nb::enum_<Kind>(module, "Kind", nb::is_arithmetic())
      .value("TENSOR", Kind::kTensor)
      .value("VALUE", Kind::kValue)
      .value("CONTAINER", Kind::kContainer);
  nb::enum_<Scope>(module, "Scope", nb::is_arithmetic())
      .value("SHARED", Scope::kShared)
      .value("COPIES", Scope::kCopies)
      .value("OPAQUE", Scope::kOpaque)
      .value("BUFFER", Scope::kBuffer)
      .value("PER_RANK", Scope::kPerRank);
  module.attr("rounded_suffix") = kRoundedSuffix;
  module.attr("device_addresses") = kDeviceAddresses;
  module.attr("staging_bytes") = Device::kStagingBytes;
  module.attr("pinned_chunk") = Device::kPinnedChunk;
  module.attr("digest_weights") = nb::bytes(digest_weights().data(), digest_weights().size_bytes());
  bind_shardings(module);
  nb::class_<State>(module, "State")
      .def(nb::init<int>())
      .def("add_tensor_layout", add_tensor_layout, arg("name"), nb::kw_only(), arg("scope"),
           arg("type"), arg("dtype"), arg("shape"), arg("sharding"), arg("local_shape"),
           arg("local_strides"), arg("training_dtype"))
      .def("join_layouts", join_layouts)
      .def(
          "add_plain_layout",
          [](State& state, Kind kind, Scope scope, std::string type) {
            return state.add_layout({kind, scope, DType::kUInt8, {}, std::move(type)});
          },
          arg("kind"), arg("scope"), arg("type"))
      .def("add_tensors", add_tensors, arg("names"), arg("layouts"), arg("addresses"))
      .def("__len__", [](const State& state) { return state.entries().size(); })
      .def("tensors_from",
           [](const State& state, size_t first) {
             State part(state.rank());
             part.add_tensors_of(state, first);
             return part;
           })
      .def("add_tensors_of", [](State& state, const State& other) { state.add_tensors_of(other); })
      .def("freeze", [](State& state, const Names& names) { state.freeze(names); })
      .def("set_deferrable", [](State& state, const Names& names) { state.set_deferrable(names); })
      .def("set_models", &State::set_models)
      .def("mark_last_as_future", &State::mark_last_as_future)
      .def("set_device",
           [](State& state, nb::object device) { state.set_device(device_for(std::move(device))); })
      .def(
          "add_value",
          [](State& state, const std::vector<std::string>& names, uint32_t layout,
             std::string json) { state.add_value(names, layout, std::move(json)); },
          arg("names"), arg("layout"), arg("json"))
      .def("finish", &State::finish);
}

}  // namespace shardkeep::binding
