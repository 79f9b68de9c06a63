// The extension module: errors, logging and interruption.
#include <array>

#include "base/clock.h"
#include "base/text.h"
#include "binding/binding.h"
#include "kernels/isa.h"
#include "native/names.h"

namespace shardkeep::binding {
namespace {

// Fault::kCancelled is missing: only the command line has it, and Python raises KeyboardInterrupt.
constexpr std::array<std::pair<Fault, const char*>, 6> kErrorClasses = {{
    {Fault::kInvalid, "InvalidError"},
    {Fault::kNotFound, "NotFoundError"},
    {Fault::kDamaged, "DamagedError"},
    {Fault::kIo, "StorageError"},
    {Fault::kTimeout, "TimedOutError"},
    {Fault::kDisplaced, "DisplacedError"},
}};

nb::handle class_named(const char* name) {
  return nb::module_::import_("shardkeep._base.errors").attr(name);
}

nb::handle class_of(Fault fault) {
  for (const auto& [known, name] : kErrorClasses) {
    if (known == fault) return class_named(name);
  }
  return error_class();
}

void translate(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    const std::string_view text = error.what();
    const nb::object message =
        nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
    PyErr_SetObject(class_of(error.fault()).ptr(), message.ptr());
  }
}

}  // namespace

nb::handle error_class() { return class_named("Error"); }

Fault fault_of(const nb::python_error& error) {
  for (const auto& [fault, name] : kErrorClasses) {
    if (error.matches(class_named(name))) return fault;
  }
  return Fault::kInvalid;
}

std::shared_ptr<nb::object> share(nb::object object) {
  return {new nb::object(std::move(object)), [](const nb::object* held) {
            const nb::gil_scoped_acquire gil;
            delete held;
          }};
}

void log_to_python(Level level, const std::string& message) {
  const nb::gil_scoped_acquire gil;
  const nb::object logger = nb::module_::import_("shardkeep._base.errors").attr("logger");
  logger.attr(level == Level::kWarning ? "warning" : "info")("%s", message);
}

IoOptions python_io_options(int threads, std::optional<int64_t> max_memory) {
  IoOptions io;
  io.threads = threads;
  io.max_memory = max_memory.value_or(io.max_memory);
  io.poll = [] {
    // Signals are checked rarely, since another thread may hold the GIL for milliseconds.
    thread_local Clock::time_point last;
    if (seconds_since(last) < 0.1) return;
    last = Clock::now();
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  };
  return io;
}

}  // namespace shardkeep::binding

// NOLINTNEXTLINE(performance-unnecessary-value-param): the macro's signature.
NB_MODULE(_core, module) {
  using namespace shardkeep;
  using namespace shardkeep::binding;
  // A traceback that is alive at exit keeps objects of ours alive, which is no leak.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  module.attr("version") = SHARDKEEP_VERSION;
  module.def("kernels", [] { return kernels().name; });
  module.attr("manifest_name") = native::kManifestName;
  module.def("step_folder_name", native::step_folder_name);
  module.def("parse_step_folder_name", native::parse_step_folder_name);
  module.def("parse_bytes", parse_bytes);
  bind_state(module);
  bind_guides(module);
  bind_optimizers(module);
  bind_checkpoint(module);
  bind_operations(module);
  bind_checkpointer(module);
  bind_remote(module);
}
