// What the parts of the Python extension share. It knows no framework: only pointers and shapes.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "base/error.h"
#include "base/log.h"
#include "engine/io_options.h"
#include "store/store.h"
#include "tensor/device.h"

namespace shardkeep::binding {

namespace nb = nanobind;

using nb::arg;
using Numbers = std::vector<int64_t>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void bind_state(nb::module_& module);
void bind_guides(nb::module_& module);
void bind_optimizers(nb::module_& module);
void bind_checkpoint(nb::module_& module);
void bind_operations(nb::module_& module);
void bind_checkpointer(nb::module_& module);
void bind_remote(nb::module_& module);

// `client` is a shardkeep._storage.client.Client, or None where no path is a URL.
std::shared_ptr<Store> store_for(nb::handle client);

// `device` is a shardkeep.adapters.Device.
std::shared_ptr<Device> device_for(nb::object device);

// Keeps `object` alive, and may be dropped on any thread.
std::shared_ptr<nb::object> share(nb::object object);

// The class sk.Error.
nb::handle error_class();

// The Fault that the class of an sk.Error stands for.
Fault fault_of(const nb::python_error& error);

// Logs to the "shardkeep" logger.
void log_to_python(Level level, const std::string& message);

// Options under which Ctrl-C cancels the reads and writes.
IoOptions python_io_options(int threads, std::optional<int64_t> max_memory);

inline std::string path_from(const nb::bytes& path) { return {path.c_str(), path.size()}; }
inline Numbers to_numbers(const Dims& dims) { return {dims.begin(), dims.end()}; }

// Runs `call` with the GIL. An sk.Error that it raises becomes an Error, which the core can pass
// to other ranks; any other exception, such as KeyboardInterrupt, goes straight through.
// The Error has `fault`, or without one, the fault of the sk.Error's class.
template <typename Call>
decltype(auto) call_python(std::optional<Fault> fault, const Call& call) {
  const nb::gil_scoped_acquire gil;
  try {
    return call();
  } catch (const nb::python_error& error) {
    if (!error.matches(error_class())) throw;
    const nb::bytes text(nb::str(error.value()).attr("encode")("utf-8", "backslashreplace"));
    throw Error(fault ? *fault : fault_of(error), path_from(text));
  }
}

}  // namespace shardkeep::binding
