#include "run/generation.h"

#include "base/json.h"
#include "base/numbers.h"
#include "native/put.h"
#include "native/run.h"
#include "run/events.h"
#include "store/machine.h"

namespace shardkeep {
namespace {

using native::Attempt;

std::string path_in(const std::string& run) { return join_path(run, native::kGenerationName); }

std::string encode_generation(const Generation& generation) {
  std::vector<std::string> inherited;
  inherited.reserve(generation.inherited.size());
  for (const Attempt& attempt : generation.inherited) inherited.push_back(attempt.text());
  return fmt::format(
      R"({{"job":"{:012x}","number":{},"folders":{},"inherited":{},"host":{},"process":{}}})"
      "\n",
      generation.job, generation.number, generation.folders, Json(inherited).dump(),
      json_string(host_name()), process_id());
}

// Nothing for any other text.
std::optional<Generation> decode_generation(std::string_view text) {
  const auto attempt_of = [](const std::string& name) {
    const auto attempt = Attempt::parse(name);
    if (!attempt) fail(Fault::kDamaged, "it names no attempt");
    return *attempt;
  };
  Generation generation;
  const auto decode = [&] {
    const Json json = parse_json(text);
    generation.job = attempt_of(json.at("job").get<std::string>() + "-0").job;
    generation.number = json.value("number", int64_t{0});
    generation.folders = json.value("folders", 1);
    for (const Json& name : json.at("inherited")) {
      generation.inherited.push_back(attempt_of(name.get<std::string>()));
    }
  };
  if (text.empty() || !ignore_errors([&] { interpreting("", decode); })) return std::nullopt;
  return generation;
}

[[noreturn]] void fail_gone(const std::string& run) {
  fail(Fault::kDisplaced,
       "{} has been deleted or moved, or another job has used and closed it. This job saves only "
       "into the run that it opened: put that back, or close this Checkpointer and open another",
       quote(run));
}

}  // namespace

bool Generation::admits(const Attempt& attempt) const {
  return attempt.job == job || std::ranges::find(inherited, attempt) != inherited.end();
}

std::optional<Generation> read_generation(Store& store, const std::string& run) {
  try {
    return decode_generation(read_text(store, path_in(run), 16 * kMiB));
  } catch (const Error& error) {
    if (error.fault() != Fault::kNotFound) throw;
    return std::nullopt;
  }
}

void check_mounted(const std::string& run, const std::string& mount) {
  if (mount.size() <= 1 || mount_of(run).point.size() >= mount.size()) return;
  fail(Fault::kIo, "{} is out of reach: its file system is no longer mounted at {}", quote(run),
       quote(mount));
}

void check_admitted(Store& store, const std::string& run, const std::string& mount,
                    const Attempt& attempt) {
  const auto generation = read_generation(store, run);
  if (generation && generation->admits(attempt)) return;
  check_mounted(run, mount);
  if (!generation) fail_gone(run);
  fail(Fault::kDisplaced,
       "another job has taken over {}. Two jobs cannot save to one run: stop one, or give it "
       "another folder",
       quote(run));
}

RunLock::RunLock(std::shared_ptr<Store> store, std::string run, std::string mount, Seconds timeout)
    : store_(std::move(store)),
      run_(std::move(run)),
      mount_(std::move(mount)),
      path_(path_in(run_)),
      grace_(grace_within(timeout)) {
  renew();
}

void RunLock::renew() {
  lock_ = nullptr;
  try {
    lock_ = lock_within(*store_, path_, Locking::kExclusive, grace_.count());
  } catch (const Error& error) {
    if (error.fault() != Fault::kNotFound) throw;
    return check_in_place();
  }
  if (!lock_) fail_taken();
}

void RunLock::check_in_place() const {
  if (store_->status(path_)) return;
  check_mounted(run_, mount_);
  if (has_begun_) fail_gone(run_);
}

void RunLock::fail_taken() const {
  int64_t process = 0;
  std::string host;
  ignore_errors([&] {
    interpreting(path_, [&] {
      const Json json = parse_json(read_text(*store_, path_));
      process = json_int(json.at("process"));
      host = json.at("host").get<std::string>();
    });
  });
  const bool here = host == host_name();
  std::string holder = host.empty() ? "" : fmt::format(" (process {} on {})", process, quote(host));
  if (here && process == process_id()) holder = " (another Checkpointer of this very process)";
  fail(Fault::kInvalid,
       "{} is in use by another live job{}. Close its Checkpointer or end it, or use another "
       "folder; to read a live run, use sk.load{}",
       quote(run_), holder, here ? "" : ". If that machine is down, delete " + quote(path_));
}

void RunLock::begin(const Generation& generation) {
  check_in_place();
  made_folder_ = made_folder_ || !store_->status(run_);
  make_folders(*store_, run_);
  std::unique_ptr<Lock> next;
  native::PutOptions how{run_, 0, {generation.job, 0}, Sync::kYes};
  how.replace = lock_ ? Replace::kYes : Replace::kNo;
  how.last_check = [&](const std::string& temporary) {
    next = store_->try_lock(temporary, Locking::kExclusive);
  };
  try {
    if (!native::put(*store_, path_, encode_generation(generation), how)) fail_taken();
  } catch (const Error& error) {
    // A job that started at the same moment has removed the temporary file.
    if (error.fault() == Fault::kNotFound && !lock_ && store_->status(path_)) fail_taken();
    throw;
  }
  lock_ = std::move(next);
  has_begun_ = true;
  store_->sync_folder(run_);
  // Ends the commits in progress that the generation does not admit. No more can begin.
  for (const native::FileName& file : native::list_files(*store_, run_)) {
    if (file.role == native::Role::kTemporary && !generation.admits(file.attempt))
      store_->remove(file.in(run_));
  }
}

void RunLock::end(uint64_t job) {
  ignore_errors([&] {
    const auto generation = read_generation(*store_, run_);
    if (!generation || generation->job != job) return;
    append_event(*store_, run_, {EventKind::kClose, {}, "the job has closed the run"});
    store_->remove(path_);
    lock_ = nullptr;
    remove_lone_log(*store_, run_);
    if (made_folder_) store_->remove_folder(run_);
  });
}

}  // namespace shardkeep
