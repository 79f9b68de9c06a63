#include "support.h"

#include <condition_variable>
#include <filesystem>
#include <mutex>
#include <set>

namespace shardkeep::testing {
namespace {

// Messages on their way. Only the ranks of one group use it.
class Mail {
 public:
  void exchange(int rank, std::span<const PeerBuffer> sent, std::span<const PeerBuffer> received,
                const std::string& phase) {
    std::unique_lock lock(mutex_);
    for (const auto& [peer, bytes] : sent) {
      EXPECT_TRUE(peer != rank && !bytes.empty());
      if (gone_.contains(rank)) break;
      auto& copy = queues_[{rank, peer}].emplace_back(bytes.begin(), bytes.end());
      if (tamper) tamper(copy);
    }
    changed_.notify_all();
    for (const PeerBuffer& peer_buffer : received) {
      auto& queue = queues_[{peer_buffer.peer, rank}];
      changed_.wait(lock, [&] {
        return !queue.empty() || gone_.contains(peer_buffer.peer) || gone_.contains(rank);
      });
      if (queue.empty()) fail(Fault::kTimeout, "{} failed at rank {}", phase, peer_buffer.peer);
      ASSERT_EQ(queue.front().size(), peer_buffer.bytes.size()) << phase;
      std::ranges::copy(queue.front(), peer_buffer.bytes.begin());
      queue.pop_front();
    }
  }

  void leave(int rank) {
    const std::scoped_lock lock(mutex_);
    gone_.insert(rank);
    changed_.notify_all();
  }

  Tamper tamper;

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::pair<int, int>, std::deque<std::vector<std::byte>>> queues_;
  std::set<int> gone_;
};

struct Meeting {
  int size = 0;
  Network network;
  std::deque<Mail> mails;  // The group's own, and then those of its twins.
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<uint64_t> sum;
  std::vector<uint64_t> result;
  int arrived = 0;
  int left = 0;  // Ranks that have ended, and so will never arrive.
  uint64_t round = 0;
};

class ThreadGroup : public Group {
 public:
  ThreadGroup(Meeting& meeting, int rank, size_t number = 0) : meeting_(meeting), rank_(rank) {
    const std::scoped_lock lock(meeting.mutex);
    if (meeting.mails.size() == number)
      meeting.mails.emplace_back().tamper = meeting.network.tamper;
    mail_ = &meeting.mails[number];
  }
  ~ThreadGroup() override { mail_->leave(rank_); }
  ThreadGroup(const ThreadGroup&) = delete;
  ThreadGroup& operator=(const ThreadGroup&) = delete;

  int rank() const override { return rank_; }
  int size() const override { return meeting_.size; }

  void sum(std::span<uint64_t> words, const std::string& phase) override {
    std::unique_lock lock(meeting_.mutex);
    if (meeting_.arrived == 0) meeting_.sum.assign(words.size(), 0);
    ASSERT_EQ(meeting_.sum.size(), words.size()) << "the ranks' collectives differ in " << phase;
    for (size_t i = 0; i < words.size(); ++i) meeting_.sum[i] += words[i];
    const uint64_t round = meeting_.round;
    if (++meeting_.arrived == meeting_.size) {
      meeting_.result = meeting_.sum;
      meeting_.arrived = 0;
      ++meeting_.round;
      meeting_.changed.notify_all();
    }
    meeting_.changed.wait(lock, [&] { return meeting_.round != round || meeting_.left > 0; });
    if (meeting_.round == round) {
      meeting_.arrived = 0;
      fail(Fault::kTimeout, "a rank did not arrive at {}", phase);
    }
    std::ranges::copy(meeting_.result, words.begin());
  }

  bool has_links() const override { return meeting_.network.has_links && size() > 1; }
  void exchange(std::span<const PeerBuffer> sent, std::span<const PeerBuffer> received,
                const std::string& phase) override {
    mail_->exchange(rank_, sent, received, phase);
  }
  std::shared_ptr<Group> twin(const std::string& phase) override {
    require_links(*this, phase);
    return std::make_shared<ThreadGroup>(meeting_, rank_, ++twins_);
  }
  void sever() override { mail_->leave(rank_); }

 private:
  Meeting& meeting_;
  int rank_;
  Mail* mail_ = nullptr;
  size_t twins_ = 0;
};

}  // namespace

std::string error_of(const std::function<void()>& work) {
  const auto problem = capture_error(work);
  return problem ? problem->what() : "";
}

Dims Random::shape(int64_t most_dims, int64_t most_size) {
  Dims shape;
  for (int64_t d = between(0, most_dims); d > 0; --d) shape.push_back(between(1, most_size));
  return shape;
}

Box Random::box_in(const Dims& shape) {
  Box box;
  for (const int64_t size : shape) {
    box.offset.push_back(between(0, size - 1));
    box.shape.push_back(between(1, size - box.offset.back()));
  }
  return box;
}

std::vector<Box> Random::tiling(const Box& box, int depth) {
  if (depth == 0 || box.shape.empty() || chance(6)) return {box};
  const size_t d = below(box.shape.size());
  if (box.shape[d] < 2) return tiling(box, depth - 1);
  Box low = box;
  Box high = box;
  low.shape[d] = between(1, box.shape[d] - 1);
  high.offset[d] += low.shape[d];
  high.shape[d] -= low.shape[d];
  std::vector<Box> boxes = tiling(low, depth - 1);
  for (const Box& more : tiling(high, depth - 1)) boxes.push_back(more);
  return boxes;
}

std::vector<std::byte> Random::bytes(int64_t count) {
  std::vector<std::byte> bytes(static_cast<size_t>(count));
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(io_());
  return bytes;
}

std::vector<int64_t> positions_of(const Box& box, const Dims& shape) {
  std::vector<int64_t> positions = {0};
  for (size_t d = 0; d < shape.size(); ++d) {
    std::vector<int64_t> longer;
    for (const int64_t position : positions) {
      for (int64_t i = box.offset[d]; i < box.end(d); ++i)
        longer.push_back((position * shape[d]) + i);
    }
    positions = longer;
  }
  return positions;
}

void run_ranks(int size, const std::function<void(const std::shared_ptr<Group>&)>& work,
               const Network& network) {
  Meeting meeting{size, network};
  std::vector<std::jthread> threads;
  threads.reserve(static_cast<size_t>(size));
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      EXPECT_EQ(error_of([&] { work(std::make_shared<ThreadGroup>(meeting, rank)); }), "");
      const std::scoped_lock lock(meeting.mutex);
      ++meeting.left;
      meeting.changed.notify_all();
    });
  }
}

std::vector<int32_t>& OwnedState::add(const std::string& name, const Dims& shape,
                                      const Sharding& sharding, const Dims& local_shape,
                                      int32_t fill, Scope scope) {
  std::vector<int32_t>& tensor = tensors_.emplace_back(volume(local_shape), fill);
  const uint32_t form = state_.add_layout(name, {Kind::kTensor, scope, DType::kInt32, shape, ""},
                                          sharding, local_shape, dense_strides(local_shape, 4));
  state_.add_tensor(name, form, tensor.data(), name == "frozen");
  return tensor;
}

const State& OwnedState::finished() {
  if (!std::exchange(finished_, true)) state_.finish();
  return state_;
}

StateSource OwnedState::source() {
  return [this]() -> const State& { return finished(); };
}

Receiver OwnedState::receiver() {
  return {[this](const Checkpoint&) {
            Request request{&finished(), {}};
            for (const LiveEntry& entry : state_.entries()) {
              request.keys.emplace_back(top_level_key(entry.name));
            }
            return request;
          },
          [](const Loaded&) {}};
}

TemporaryFolder::TemporaryFolder(const std::string& parent)
    : path_(join_path(parent.empty() ? std::filesystem::temp_directory_path().string() : parent,
                      "test-" + native::Attempt::first().text())) {
  std::filesystem::create_directory(path_);
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace shardkeep::testing
