// Rank 0 makes a folder with a new name, and each note in it is "<rank>.<what>". Its own are apart
// from the others', so that these need not list each other's.
#include "engine/file_rendezvous.h"

#include <map>

#include "base/text.h"
#include "base/wire.h"
#include "engine/scratch.h"
#include "kernels/checksum.h"

namespace shardkeep {
namespace {

constexpr std::string_view kLeader = "first";
constexpr std::string_view kFollowers = "others";
constexpr std::string_view kAlive = "alive-";
constexpr std::string_view kFailed = "failed";
constexpr std::string_view kLeft = "left";

std::string said_in(int round) { return fmt::format("said-{}", round); }

std::string note_in(const std::string& meeting, int rank, std::string_view what) {
  return fmt::format("{}/{}/{}.{}", meeting, rank == 0 ? kLeader : kFollowers, rank, what);
}

std::string meeting_prefix(const RendezvousOptions& options) {
  return fmt::format("{}ranks-{:016x}-", kScratchPrefix, checksum(options.task));
}

std::vector<std::string> meetings_of(Store& store, const RendezvousOptions& options) {
  const std::string prefix = meeting_prefix(options);
  std::vector<std::string> paths;
  for (const std::string& name : store.list(options.folder)) {
    if (name.starts_with(prefix)) paths.push_back(join_path(options.folder, name));
  }
  return paths;
}

// Reads awaited notes. An error of storage is tried again, until it has lasted too long.
class NotePoller {
 public:
  NotePoller(Store& store, Seconds timeout) : store_(store), timeout_(timeout) {}

  std::optional<std::string> poll(const std::string& path) {
    constexpr int64_t kLargestNote = 2 * kGiB;  // It may have all of a rank's checksums.
    try {
      auto text = read_note(store_, path, kLargestNote);
      failing_since_.erase(path);
      return text;
    } catch (const Error& error) {
      const auto since = failing_since_.try_emplace(path, Clock::now()).first->second;
      if (error.fault() != Fault::kIo || Clock::now() - since > timeout_ / 2) throw;
      return std::nullopt;
    }
  }

 private:
  Store& store_;
  Seconds timeout_;
  std::map<std::string, Clock::time_point> failing_since_;
};

std::string absence(std::span<const int> ranks, const RendezvousOptions& options) {
  return fmt::format(
      "{} did not come to {} within {:g} s. Every rank must run this command, and see that folder",
      format_ranks(ranks), quote(options.folder), options.timeout.count());
}

}  // namespace

FileRendezvous::FileRendezvous(std::shared_ptr<Store> store, RendezvousOptions options)
    : store_(std::move(store)), options_(std::move(options)) {}

std::string FileRendezvous::path_of(int rank, std::string_view what) const {
  return note_in(meeting_, rank, what);
}

void FileRendezvous::meet() {
  if (size() > 1) leads() ? open_meeting() : join_meeting();
}

void FileRendezvous::reset_signs(int count, int64_t beats) {
  const MutexLock lock(mutex_);
  signs_.assign(static_cast<size_t>(count), {beats, Clock::now()});
}

void FileRendezvous::open_meeting() {
  make_folders(*store_, options_.folder);
  const std::vector<std::string> earlier = meetings_of(*store_, options_);
  meeting_ = join_path(options_.folder, meeting_prefix(options_) + random_word());
  for (const std::string_view part : {kLeader, kFollowers})
    make_folders(*store_, join_path(meeting_, part));
  reset_signs(size(), -1);
  std::string words;
  for (const std::string& word : collect("")) words += word;
  reset_signs(size(), 0);
  // Only now has every rank stopped writing to them.
  for (const std::string& path : earlier) ignore_errors([&] { remove_tree(*store_, path); });
  announce(std::move(words));
}

// Writes a random word into every meeting that it finds, and joins the one whose rank 0 repeats
// that word, which only a live rank 0 can.
void FileRendezvous::join_meeting() {
  const std::string word = fmt::format("{}:{}/{} ", random_word(), rank(), size());
  std::map<std::string, bool> had_failed;
  NotePoller reader(*store_, options_.timeout);
  for (const auto start = Clock::now(); meeting_.empty(); pause(start)) {
    for (const std::string& path : meetings_of(*store_, options_)) {
      const auto failure = reader.poll(note_in(path, 0, kFailed));
      if (!had_failed.contains(path)) {
        if (!ignore_errors([&] { write_note(*store_, note_in(path, rank(), said_in(0)), word); }))
          continue;
        had_failed[path] = failure.has_value();
      }
      const std::string words = reader.poll(note_in(path, 0, said_in(1))).value_or("");
      if (words.find(word) != std::string::npos || (failure && !had_failed[path])) meeting_ = path;
    }
    // A rank 0 that waits in vain for another should be the one to say so.
    if (meeting_.empty() && Clock::now() - start > options_.timeout * (had_failed.empty() ? 1 : 2))
      throw Error(Fault::kCancelled, absence(std::vector{0}, options_));
    if (meeting_.empty()) continue;
    reset_signs(1, 0);
    round_ = 2;
  }
}

IoOptions FileRendezvous::attach(IoOptions io) {
  if (size() == 1) return io;
  io.progress = [this, inner = io.progress](int64_t bytes) {
    if (inner) inner(bytes);
    pulse();
  };
  io.poll = [this, inner = io.poll] {
    if (inner) inner();
    pulse();
  };
  return io;
}

void FileRendezvous::pulse() {
  if (!mutex_.try_lock()) return;  // Another thread is at it.
  const MutexLock lock(mutex_, std::adopt_lock);
  if (meeting_.empty()) return;
  const Seconds interval = std::min(options_.timeout / 8, Seconds(5));
  try {
    if (trouble_.empty() && Clock::now() - watched_ > std::min(interval, Seconds(0.25))) watch();
    if (trouble_.empty() && Clock::now() - beaten_ > interval) beat();
  } catch (const Error& error) {
    trouble_ = error.what();
  }
  if (!trouble_.empty()) throw Error(Fault::kCancelled, trouble_);
}

// The heartbeat is a count in a file's name, so that no clocks are compared.
void FileRendezvous::beat() {
  const auto path = [&](int64_t count) {
    return path_of(rank(), fmt::format("{}{}", kAlive, count));
  };
  write_text(*store_, path(++beats_), "", Sync::kNo);
  store_->remove(path(beats_ - 1));
  beaten_ = Clock::now();
}

void FileRendezvous::watch() {
  const std::vector<std::string> names =
      store_->list(join_path(meeting_, leads() ? kFollowers : kLeader));
  if (names.empty() && !store_->status(meeting_)) {
    fail(Fault::kCancelled, "rank 0 has gone on without rank {}, or {} was deleted", rank(),
         quote(meeting_));
  }
  watched_ = Clock::now();
  for (const std::string& name : names) {
    const int64_t number = parse_digits(name.substr(0, name.find('.'))).value_or(INT32_MAX);
    if (number >= std::ssize(signs_)) continue;
    const std::string what = name.substr(name.find('.') + 1);
    Sign& sign = signs_[static_cast<size_t>(number)];
    if (what.starts_with(kAlive) || what == said_in(0)) {
      const int64_t count = parse_digits(what.substr(what.find('-') + 1)).value_or(0);
      if (count > sign.beats) sign = {count, watched_, sign.has_left};
    }
    sign.has_left = sign.has_left || what == kLeft || what == kFailed;
    if (what != kFailed || !trouble_.empty()) continue;
    trouble_ = read_note(*store_, path_of(static_cast<int>(number), kFailed)).value_or("");
  }
  std::vector<int> absent;
  std::vector<int> silent;
  for (int other = leads() ? 1 : 0; other < std::ssize(signs_); ++other) {
    const Sign& sign = signs_[static_cast<size_t>(other)];
    if (watched_ - sign.seen <= options_.timeout) continue;
    if (sign.beats < 0) absent.push_back(other);
    // A rank that has arrived sends heartbeats only once all have.
    if (sign.beats >= 0 && round_ > 0) silent.push_back(other);
  }
  if (trouble_.empty() && !absent.empty()) trouble_ = absence(absent, options_);
  if (trouble_.empty() && !silent.empty()) {
    trouble_ = fmt::format("no sign of life from {} for {:g} s", format_ranks(silent),
                           options_.timeout.count());
  }
}

void FileRendezvous::pause(Clock::time_point start) {
  if (options_.poll) options_.poll();
  pulse();
  std::this_thread::sleep_for(
      std::clamp(Seconds(seconds_since(start) / 8), Seconds(0.001), Seconds(0.25)));
}

std::string FileRendezvous::hear(int rank, int round) {
  NotePoller reader(*store_, options_.timeout);
  for (const auto start = Clock::now();; pause(start)) {
    if (auto text = reader.poll(path_of(rank, said_in(round)))) return std::move(*text);
  }
}

std::string FileRendezvous::announce(std::string text) {
  if (size() == 1) return text;
  if (!leads()) return hear(0, round_++);
  write_note(*store_, path_of(0, said_in(round_++)), text);
  return text;
}

std::vector<std::string> FileRendezvous::collect(std::string text) {
  std::vector<std::string> texts;
  if (!leads()) write_note(*store_, path_of(rank(), said_in(round_)), text);
  if (leads()) texts.push_back(std::move(text));
  for (int other = 1; leads() && other < size(); ++other) texts.push_back(hear(other, round_));
  ++round_;
  return texts;
}

std::vector<std::string> FileRendezvous::exchange(std::string text) {
  WireWriter out;
  for (const std::string& one : collect(std::move(text))) out.put_text(one);
  const std::string all = announce(out.take());
  std::vector<std::string> texts;
  for (WireReader in(all); !in.done();) texts.emplace_back(in.get_text());
  return texts;
}

void FileRendezvous::check_same(std::string_view text, std::string_view differ) {
  const std::vector<std::string> texts = collect(fmt::format("{} {}", size(), text));
  std::vector<int> odd;
  for (size_t other = 1; other < texts.size(); ++other) {
    if (texts[other] != texts[0]) odd.push_back(static_cast<int>(other));
  }
  if (!odd.empty()) fail(Fault::kInvalid, "rank 0 and {} {}", format_ranks(odd), differ);
}

void FileRendezvous::leave(std::string_view failure) {
  if (meeting_.empty()) return;
  // The outcome is decided, so a launcher that now ends the ranks should not change it.
  options_.poll = {};
  if (failure.empty()) {
    announce("");
  } else if (const MutexLock lock(mutex_); leads() || trouble_.empty()) {
    const std::string text =
        failure == trouble_ ? trouble_ : fmt::format("rank {} failed: {}", rank(), failure);
    ignore_errors([&] { write_note(*store_, path_of(rank(), kFailed), text); });
  }
  ignore_errors([&] {
    leads() ? close_meeting(failure.empty() ? Seconds(60) : Seconds(5))
            : write_text(*store_, path_of(rank(), kLeft), "", Sync::kNo);
  });
  meeting_.clear();
}

// The notes stay until those that are alive have read them.
void FileRendezvous::close_meeting(Seconds timeout) {
  retry_for(std::min(timeout, options_.timeout), [&] {
    const MutexLock lock(mutex_);
    watch();
    const Clock::time_point now = watched_;
    return std::all_of(signs_.begin() + 1, signs_.end(), [&](const Sign& sign) {
      return sign.has_left || (sign.beats != 0 && now - sign.seen > options_.timeout);
    });
  });
  remove_tree(*store_, meeting_);
}

}  // namespace shardkeep
