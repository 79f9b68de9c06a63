// One rank of a simulated job makes its first plan, or opens a checkpoint and plans its load.
// Each takes a process of its own, for the sake of its peak memory. scale.py drives this.
#include <cstring>
#include <ctime>
#include <fstream>

#include "base/clock.h"
#include "base/json.h"
#include "kernels/checksum.h"
#include "load/match.h"
#include "native/reader.h"
#include "open/formats.h"
#include "plan/read_plan.h"
#include "save/planner.h"
#include "simulation.h"

namespace shardkeep::simulation {
namespace {

constexpr const char* kUsage =
    "usage: shardkeep_scale_bench model\n"
    "       shardkeep_scale_bench plan|load FOLDER RANK RANKS REPLICAS BUCKET HAS_OPTIMIZER";

// Plays all other ranks in the collectives of a first plan, with no network.
class Chorus : public Group {
 public:
  Chorus(int rank, int size, Descriptions descriptions) : rank_(rank), size_(size) {
    gathers_.push_back({{"", std::vector<int>(static_cast<size_t>(size))}});  // Differing buffers.
    std::iota(gathers_[0][0].ranks.begin(), gathers_[0][0].ranks.end(), 0);
    std::ranges::move(descriptions, std::back_inserter(gathers_));
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void sum(std::span<uint64_t> words, const std::string& /*phase*/) override {
    ++collectives;
    bytes += static_cast<int64_t>(words.size_bytes());
    if (next_ == gathers_.size() && !owes_messages_ && words[1] != 0)
      fail(Fault::kInvalid, "the planner has refused the simulated state");
    if (owes_messages_) return send_messages(words);
    if (std::ssize(words) == 2 * int64_t{size_}) return send_labels(words);
    // All ranks raise the same flags, and the terms of a ring cancel.
    for (uint64_t& word : words) word = word == 1 ? static_cast<uint64_t>(size_) : 0;
  }

  int64_t collectives = 0;
  int64_t bytes = 0;

 private:
  void send_labels(std::span<uint64_t> words) {
    const uint64_t own = words[2 * static_cast<size_t>(rank_)];
    for (const Collapsed& message : gathers_.at(next_)) {
      const uint64_t digest = checksum(message.bytes);
      for (const int rank : message.ranks) {
        words[2 * static_cast<size_t>(rank)] = digest;
        words[(2 * static_cast<size_t>(rank)) + 1] = message.bytes.size();
      }
    }
    if (words[2 * static_cast<size_t>(rank_)] != own)
      fail(Fault::kInvalid, "the rank sent something that the simulation does not expect");
    owes_messages_ = gathers_[next_++].size() > 1;
  }

  void send_messages(std::span<uint64_t> words) {
    for (const Collapsed& message : gathers_[next_ - 1]) {
      std::memcpy(words.data(), message.bytes.data(), message.bytes.size());
      words = words.subspan(static_cast<size_t>(ceil_div(std::ssize(message.bytes), 8)));
    }
    owes_messages_ = false;
  }

  int rank_;
  int size_;
  std::vector<std::vector<Collapsed>> gathers_;
  size_t next_ = 0;
  bool owes_messages_ = false;
};

class CountedFiles : public Files {
 public:
  std::unique_ptr<ReadFile> open(const std::string& path) override {
    headers += path.ends_with(".safetensors") ? 1 : 0;
    return posix_store()->open(path);
  }
  int64_t headers = 0;
};

class Stopwatch {
 public:
  // With the peak memory of the whole process.
  Json read() const {
    std::ifstream status("/proc/self/status");
    std::string word;
    int64_t peak = 0;
    while (status >> word && word != "VmHWM:") continue;
    status >> peak;
    return {{"seconds", seconds_since(start_)},
            {"cpu_seconds", static_cast<double>(std::clock() - cpu_) / CLOCKS_PER_SEC},
            {"peak", peak * kKiB}};
  }

 private:
  Clock::time_point start_ = Clock::now();
  std::clock_t cpu_ = std::clock();
};

// The ranks' files are empty: they are there to be listed.
int64_t write_checkpoint(const std::string& folder, const LocalSavePlan& local_plan) {
  using native::FileName, native::Role;
  const auto store = posix_store();
  const native::Manifest manifest =
      manifest_of(local_plan.bound.plan.index, local_plan.index,
                  std::ssize(local_plan.layout.files.at(0).image.header));
  const auto write = [&](const FileName& name, std::string_view text) {
    write_text(*store, name.in(folder), text, Sync::kNo);
  };
  make_folders(*store, folder);
  write({Role::kIndex, 0, manifest.attempt}, local_plan.index);
  for (const native::RankRecord& record : manifest.ranks) {
    write({Role::kMeta, record.rank, manifest.attempt}, "");
    for (const native::DataRecord& file : record.data)
      write({Role::kData, record.rank, manifest.attempt, file.number}, "");
  }
  const std::string text = native::encode_manifest(manifest);
  write_text(*store, join_path(folder, native::kManifestName), text, Sync::kNo);
  return std::ssize(text);
}

Json first_plan(const std::string& folder, const Layout& layout, int rank) {
  const Job job(layout);
  const State state = job.state_of(rank);
  Chorus group(rank, layout.ranks, job.descriptions());
  const Stopwatch watch;
  const SavePlanner::Result agreed = SavePlanner().agree_on({&state}, group, "save", IoOptions());
  Json result = watch.read();
  const Balance balance = balance_of(agreed.local_plan->bound.plan.index, layout);
  result.update({{"collectives", group.collectives},
                 {"exchanged", group.bytes},
                 {"index", agreed.local_plan->index.size()},
                 {"manifest", write_checkpoint(folder, *agreed.local_plan)},
                 {"busiest", balance.busiest},
                 {"least_busiest", balance.least}});
  return result;
}

// What a load does up to its first read of tensor data, and in the same batches.
Json plan_load(const Checkpoint& checkpoint, const State& state, int ranks) {
  const Match matched = match(checkpoint, {&state, {"model", "optimizer"}}, ranks, {});
  const auto batch = static_cast<size_t>(IoOptions().max_memory) / 8 / sizeof(Copy);
  std::vector<Copy> copies;
  std::vector<bool> touched(checkpoint.sources.files.size());
  size_t pieces = 0;
  int64_t wanted = 0;
  int64_t spanned = 0;
  for (const auto& [entry, item] : matched.tensors) {
    const LocalLayout& form = state.layout_of(*entry);
    for (const LocalRegion& holding : form.local_regions) {
      for_each_box(holding.region, [&, entry = entry, item = item](const Box& box) {
        const int64_t offset = offset_of(box.offset, holding.region.box.offset, holding.strides);
        plan_copies(entry->name, item, box,
                    {entry->data + (holding.offset + offset), holding.strides, form.spec.dtype},
                    copies);
        wanted += box.volume() * size_of(form.spec.dtype);
      });
    }
    if (copies.size() < batch && entry != matched.tensors.back().entry) continue;
    for (const ReadTask& task : plan_reads(copies, kBlockSize, 8 * kMiB)) {
      touched[task.source] = true;
      spanned += task.end - task.begin;
    }
    pieces += copies.size();
    copies.clear();
  }
  return {{"pieces", pieces},
          {"files", std::count(touched.begin(), touched.end(), true)},
          {"wanted", wanted},
          {"spanned", spanned}};
}

Json open_and_plan(const std::string& folder, const Layout& layout, int rank) {
  const Job job(layout);
  const State state = job.state_of(rank);
  const Stopwatch watch;
  const Checkpoint checkpoint = open_checkpoint(posix_store(), folder);
  const Json opened = watch.read();
  Json result = plan_load(checkpoint, state, layout.ranks);
  result.update(watch.read());
  result["open_seconds"] = opened["seconds"];
  result["open_cpu_seconds"] = opened["cpu_seconds"];
  const auto counted = std::make_shared<CountedFiles>();
  plan_load(native::open_step(posix_store(), folder, counted), state, layout.ranks);
  result["headers"] = counted->headers;
  return result;
}

Json run(const std::vector<std::string>& words) {
  if (words == std::vector<std::string>{"model"}) {
    Json shapes;
    for (const Weight& weight : model())
      shapes[weight.name] = std::vector<int64_t>(weight.shape.begin(), weight.shape.end());
    return shapes;
  }
  const auto number = [&](size_t at) { return parse_digits(words[at]).value_or(-1); };
  if (words.size() != 7 || (words[0] != "plan" && words[0] != "load"))
    throw Error(Fault::kInvalid, kUsage);
  const Layout layout{static_cast<int>(number(3)), static_cast<int>(number(4)), number(5),
                      number(6) != 0};
  const auto rank = static_cast<int>(number(2));
  const int unit = layout.bucket > 0 ? kStages * kTensorParallel : layout.replicas;
  if (rank < 0 || rank >= layout.ranks || unit < 1 || layout.ranks % unit != 0)
    fail(Fault::kInvalid, "RANK must be below RANKS, and RANKS a multiple of {}", unit);
  return words[0] == "plan" ? first_plan(words[1], layout, rank)
                            : open_and_plan(words[1], layout, rank);
}

}  // namespace
}  // namespace shardkeep::simulation

int main(int argc, char** argv) {
  try {
    fmt::print("{}\n", shardkeep::simulation::run({argv + 1, argv + argc}).dump());
    return 0;
  } catch (const std::exception& error) {
    static_cast<void>(std::fprintf(stderr, "%s\n", error.what()));
    return 2;
  }
}
