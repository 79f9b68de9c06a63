#include "comm/peer_reader.h"

#include <map>
#include <set>

#include "base/numbers.h"
#include "base/text.h"
#include "base/wire.h"
#include "engine/source.h"
#include "kernels/checksum.h"

namespace shardkeep {

struct Ask {
  int holder = 0;
  std::string_view path;
  int64_t offset = 0;
  int64_t size = 0;
  friend auto operator<=>(const Ask&, const Ask&) = default;
};

struct Reply {
  int64_t file_size = 0;
  int64_t fault = -1;
  uint64_t checksum = 0;
  std::array<char, 488> message{};

  std::span<std::byte> bytes() { return std::as_writable_bytes(std::span(this, 1)); }
};

namespace {

constexpr int64_t kLargestFetch = 8 * kMiB;
// What one rank reads for others in a round, however many ask.
constexpr int64_t kMostServed = 32 * kMiB;

// The holder of a request that is for all ranks.
constexpr int kAllRanks = -1;

struct Serving {
  Reply reply;
  std::shared_ptr<const std::byte> data;
};

std::shared_ptr<const std::byte> bytes_of(const ReadFile& file, int64_t offset, int64_t size,
                                          bool may_view) {
  if (may_view && size >= kBlockSize && offset % kBlockSize == 0 && offset + size <= file.size()) {
    if (auto view = file.view(offset, size)) return view;
  }
  const auto buffer = std::make_shared_for_overwrite<std::byte[]>(static_cast<size_t>(size));
  file.read(offset, {buffer.get(), static_cast<size_t>(size)});
  return {buffer, buffer.get()};
}

Serving serve(const PeerReader::Opener& open, const Ask& ask, bool checks) {
  Serving serving;
  const auto problem = capture_error([&] {
    const auto file = open(std::string(ask.path));
    serving.reply.file_size = file->size();
    if (ask.size == 0) return;
    // A view may lose pages, which only a file's own checksums would show.
    serving.data = bytes_of(*file, ask.offset, ask.size, !checks);
    if (checks)
      serving.reply.checksum =
          checksum(std::span(serving.data.get(), static_cast<size_t>(ask.size)));
  });
  if (!problem) return serving;
  serving.reply.fault = static_cast<int64_t>(problem->fault());
  std::string_view(problem->what()).copy(serving.reply.message.data(), sizeof(Reply::message) - 1);
  const auto zeros = std::make_shared<std::byte[]>(static_cast<size_t>(ask.size) + 1);
  serving.data = {zeros, zeros.get()};
  return serving;
}

// Every rank sees all that is asked, and so grants the same.
class Allowance {
 public:
  bool grants(const Ask& ask) {
    if (granted_.contains(ask)) return true;
    int64_t& spent = spent_[ask.holder];
    if (spent + ask.size > kMostServed) return false;
    spent += ask.size;
    return granted_.insert(ask).second;
  }

 private:
  std::set<Ask> granted_;
  std::map<int, int64_t> spent_;
};

}  // namespace

struct PeerReader::Want {
  Ask ask;
  std::byte* to = nullptr;
  Reply reply;
  bool is_granted = false;  // For the thread that runs a round.
  bool is_done = false;
};

int64_t PeerReader::fetch(int holder, const std::string& path, int64_t offset,
                          std::span<std::byte> out) {
  std::vector<Want> own;
  for (int64_t at = 0; at == 0 || at < std::ssize(out); at += kLargestFetch) {
    const int64_t size = std::min(kLargestFetch, std::ssize(out) - at);
    own.push_back({{holder, path, offset + at, size}, out.data() + at});
  }
  await(own);
  for (const auto& [ask, to, reply, is_granted, is_done] : own) {
    if (reply.fault >= 0)
      fail(static_cast<Fault>(reply.fault), "on rank {}: {}", holder, reply.message.data());
    if (!options_.checks || ask.size == 0 ||
        checksum(std::span<const std::byte>(to, static_cast<size_t>(ask.size))) == reply.checksum)
      continue;
    fail(Fault::kIo, "a part of {} was damaged on its way from rank {}; load it again", quote(path),
         holder);
  }
  return own[0].reply.file_size;
}

void PeerReader::convene(const std::string& request) {
  std::vector<Want> own = {{{kAllRanks, request}}};
  await(own);
}

void PeerReader::await(std::vector<Want>& own) {
  MutexLock lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
  for (Want& want : own) wants_.push_back(&want);
  while (!std::ranges::all_of(own, &Want::is_done)) {
    in_round_ ? round_ended_.wait(lock) : static_cast<void>(take_turn(lock, false));
  }
}

void PeerReader::sum(std::span<uint64_t> words, const std::string& phase) {
  MutexLock lock(mutex_);
  while (!take_turn(lock, true)) {
  }
  lock.unlock();
  group_.sum(words, phase);
}

// Runs one round, during which it lets go of `lock`. Returns whether all ranks are idle.
bool PeerReader::take_turn(std::unique_lock<std::mutex>& lock, bool is_idle) {
  if (failure_) std::rethrow_exception(failure_);
  const std::vector<Want*> wants = wants_;
  in_round_ = true;
  lock.unlock();
  bool all_idle = false;
  std::exception_ptr failure;
  try {
    all_idle = run_round(wants, is_idle);
  } catch (...) {
    failure = std::current_exception();
  }
  lock.lock();
  in_round_ = false;
  round_ended_.notify_all();
  if (failure) {
    wants_.clear();
    std::rethrow_exception(failure_ = failure);
  }
  std::erase_if(wants_, [](Want* want) { return want->is_done = want->is_granted; });
  return all_idle;
}

bool PeerReader::run_round(const std::vector<Want*>& wants, bool is_idle) {
  WireWriter out;
  for (const Want* want : wants) {
    out.put(want->ask.holder);
    out.put_text(want->ask.path);
    out.put(want->ask.offset);
    out.put(want->ask.size);
  }
  const std::vector<Collapsed> lists = gather_distinct(group_, is_idle ? "" : out.take(), phase_);
  if (lists.size() == 1 && is_idle) return true;

  Allowance allowance;
  std::map<Ask, Serving> served;
  std::set<std::string_view> requests;
  std::vector<PeerBuffer> sent;
  std::vector<PeerBuffer> received;
  for (const auto& [bytes, askers] : lists) {
    const bool is_own = std::ranges::binary_search(askers, rank());
    size_t number = 0;
    for (WireReader in(bytes); !in.done(); ++number) {
      const Ask ask{in.get<int>(), in.get_text(), in.get(), in.get()};
      if (!allowance.grants(ask)) continue;
      if (is_own) wants[number]->is_granted = true;
      if (ask.holder == kAllRanks) {
        requests.insert(ask.path);
        continue;
      }
      const auto add = [&](std::vector<PeerBuffer>& to, int peer, Reply& reply, std::byte* data) {
        to.push_back({peer, reply.bytes()});
        if (ask.size > 0) to.push_back({peer, {data, static_cast<size_t>(ask.size)}});
      };
      if (is_own) add(received, ask.holder, wants[number]->reply, wants[number]->to);
      if (ask.holder != rank()) continue;
      const auto [found, added] = served.try_emplace(ask);
      Serving& serving = found->second;
      if (added) serving = serve(open_, ask, options_.checks);
      for (const int asker : askers)
        add(sent, asker, serving.reply, const_cast<std::byte*>(serving.data.get()));
    }
  }
  group_.exchange(sent, received, phase_.text);
  for (const std::string_view request : requests) options_.convene(request);
  return false;
}

}  // namespace shardkeep
