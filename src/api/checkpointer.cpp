#include "shardkeep/checkpointer.h"

#include <dlfcn.h>

#include "agent/agent.h"
#include "api/state.h"
#include "checkpointer/checkpointer.h"
#include "store/machine.h"

namespace shardkeep::v1 {
namespace {

// The program is beside the library in a build folder, and in the folder of programs once both are
// installed, wherever that tree has been moved.
std::string own_program() {
  static const char kInLibrary = 0;
  Dl_info library{};
  if (::dladdr(&kInLibrary, &library) == 0) fail(Fault::kIo, "cannot find the library's own file");
  const auto store = posix_store();
  const std::string folder = parent_of(store->canonical(library.dli_fname));
  std::string beside = join_path(folder, "shardkeep");
  const auto status = store->status(beside);
  if (status && !status->is_folder) return beside;
  return join_path(folder, SHARDKEEP_FROM_LIBRARY_TO_PROGRAMS "/shardkeep");
}

core::CheckpointerOptions options_for(const std::string& folder, const CheckpointerOptions& given) {
  // Every clock can add a year to the present.
  constexpr Seconds kYear{365 * 86400};
  if (!(given.timeout.count() > 0))
    fail(Fault::kInvalid, "the timeout must be positive, not {} s", given.timeout.count());
  core::CheckpointerOptions options;
  options.folder = absolute_path(folder);
  options.policy.retention.keep = given.keep;
  options.policy.retention.keep_every = given.keep_every;
  options.policy.retention.check();
  options.policy.timeout = std::min<Seconds>(given.timeout, kYear);
  options.io.threads = 0;
  options.shared_memory = absolute_path(given.shared_memory, "shared_memory");
  const std::string program =
      given.program.empty() ? own_program() : absolute_path(given.program, "program");
  options.start_agent = std::bind_front(start_agent, Launcher{{program}, ""});
  options.fresh.keys = {given.fresh.begin(), given.fresh.end()};
  if (given.max_overhead && !(*given.max_overhead > 0 && *given.max_overhead < 1))
    fail(Fault::kInvalid, "max_overhead must be between 0 and 1, not {}", *given.max_overhead);
  options.max_overhead = given.max_overhead;
  options.log = to_core(given.warn);
  return options;
}

}  // namespace

struct Checkpointer::Impl {
  Impl(const std::shared_ptr<core::Group>& group, core::CheckpointerOptions options)
      : rank(group->rank()),
        log(options.log),
        run(core::Checkpointer::open(posix_store(), group, std::move(options))) {}
  ~Impl() {
    if (process != process_id()) return;
    try {
      run->abandon();
    } catch (const std::exception& error) {
      log(Level::kWarning, error.what());
    }
  }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  int process = process_id();
  int rank;
  Log log;
  std::shared_ptr<core::Checkpointer> run;
};

Checkpointer::Checkpointer(const std::string& folder, const CheckpointerOptions& options) {
  guarded([&] {
    const auto group = to_core(options.group);
    core::CheckpointerOptions checked;
    run_collectively(*group, "the start of a Checkpointer",
                     [&] { checked = options_for(folder, options); });
    impl_ = std::make_unique<Impl>(group, std::move(checked));
  });
}

Checkpointer::~Checkpointer() = default;
Checkpointer::Checkpointer(Checkpointer&& other) noexcept = default;
Checkpointer& Checkpointer::operator=(Checkpointer&& other) noexcept = default;

std::optional<int64_t> Checkpointer::restore(const State& state) {
  Described described(state, impl_->rank);
  const auto restored = guarded([&] { return impl_->run->restore(described.receiver()); });
  return restored ? restored->loaded.step : std::nullopt;
}

bool Checkpointer::save(int64_t step, const State& state, Persist persist) {
  core::SaveOptions options;
  options.persist = persist == Persist::kYes;
  if (!guarded([&] { return impl_->run->is_due({step, options.persist}); })) return false;
  Described described(state, impl_->rank);
  guarded([&] { impl_->run->save(step, described.source(), options); });
  return true;
}

void Checkpointer::wait() {
  guarded([&] { impl_->run->wait(); });
}

void Checkpointer::close() {
  guarded([&] { impl_->run->close(); });
}

}  // namespace shardkeep::v1
