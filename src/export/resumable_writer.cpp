#include "export/resumable_writer.h"

#include <set>

#include "base/mutex.h"
#include "base/text.h"
#include "base/wire.h"
#include "engine/crc_verifier.h"
#include "engine/scratch.h"
#include "export/fingerprint.h"
#include "kernels/checksum.h"
#include "store/visibility.h"

namespace shardkeep {
namespace {

// Chunks that are durable, and the source's CRC ranges that are still to be checked for them.
struct Report {
  std::vector<Chunk> chunks;
  std::vector<CrcVerifier::Open> crc_ranges;

  std::string encode(bool with_checksums = false) const {
    WireWriter out;
    out.put(std::ssize(chunks));
    for (const Chunk& chunk : chunks) {
      for (const int64_t number : {static_cast<int64_t>(chunk.file), chunk.begin, chunk.end,
                                   static_cast<int64_t>(chunk.digest)})
        out.put(number);
      out.put_list(chunk.shares);
      out.put(with_checksums ? std::ssize(chunk.checksums) : 0);
      for (size_t i = 0; with_checksums && i < chunk.checksums.size(); ++i)
        out.put(static_cast<int64_t>(chunk.checksums[i]));
    }
    for (const auto& [source, crc_range, unread] : crc_ranges) {
      for (const int64_t number :
           {int64_t{source}, crc_range.begin, crc_range.end, int64_t{crc_range.crc}})
        out.put(number);
    }
    return out.take();
  }

  void add(std::string_view encoded) {
    WireReader in(encoded);
    for (int64_t count = in.get(); count > 0; --count) {
      chunks.push_back({in.get<size_t>(), in.get(), in.get(), in.get<uint64_t>(),
                        in.get_list<std::vector<uint32_t>>(),
                        in.get_list<std::vector<uint64_t>>()});
    }
    while (!in.done())
      crc_ranges.push_back({in.get<uint32_t>(), {in.get(), in.get(), in.get<uint32_t>()}});
  }

  void sort() {
    std::ranges::sort(chunks, {}, [](const Chunk& s) { return std::pair(s.file, s.begin); });
    const auto place = [](const CrcVerifier::Open& o) {
      return std::pair(o.source, o.crc_range.begin);
    };
    std::ranges::sort(crc_ranges, {}, place);
    crc_ranges.erase(std::ranges::unique(crc_ranges, {}, place).begin(), crc_ranges.end());
  }
};

struct ChunkTask {
  Chunk chunk;
  int rank = 0;
  // It was written before: it is read back, and rewritten only if damaged.
  bool is_journaled = false;
};

// Writing a smaller file again is as cheap as reading it back.
constexpr int64_t kSmallOutput = 4 * kBlockSize;

// Each rank gets an even share of what is to be read back, and one of what is missing.
std::vector<ChunkTask> distribute_tasks(std::span<const Output> outputs,
                                        const std::vector<Chunk>& done, int64_t longest,
                                        const FileRendezvous& rendezvous) {
  std::vector<ChunkTask> tasks;
  std::vector<Chunk> gaps;
  auto next = done.begin();
  for (size_t file = 0; file < outputs.size(); ++file) {
    const int64_t size = outputs[file].size;
    int64_t at = 0;
    for (; next != done.end() && next->file == file; ++next) {
      if (next->begin < at || next->end > size || size <= kSmallOutput) continue;
      if (next->begin > at) gaps.push_back({file, at, next->begin});
      tasks.push_back({*next, 0, true});
      at = next->end;
    }
    if (at < size || size == 0) gaps.push_back({file, at, size});
  }
  int64_t total = 0;
  int64_t assigned = 0;
  for (const ChunkTask& task : tasks) total += task.chunk.size();
  for (ChunkTask& task : tasks) {
    task.rank = rendezvous.owner(assigned, total);
    assigned += task.chunk.size();
  }
  total = assigned = 0;
  for (const Chunk& gap : gaps) total += gap.size();
  for (Chunk& gap : gaps) {
    for (bool is_last = false; !is_last;) {
      const int64_t room =
          round_up(rendezvous.quota(total) - (assigned % rendezvous.quota(total)), kBlockSize);
      const int64_t size =
          gap.size() <= kSmallOutput ? gap.size() : std::min({gap.size(), room, longest});
      tasks.push_back({{gap.file, gap.begin, gap.begin + size}, rendezvous.owner(assigned, total)});
      assigned += size;
      gap.begin += size;
      is_last = gap.size() == 0;
    }
  }
  return tasks;
}

class ResumableWriter {
 public:
  ResumableWriter(const Conversion& conversion, const WriteJob& job)
      : conversion_(conversion),
        job_(job),
        outputs_(job.outputs),
        store_(*conversion.store),
        rendezvous_(*conversion.rendezvous) {}

  void run() {
    const uint64_t fingerprint = fingerprint_of(conversion_, outputs_);
    rendezvous_.check_same(
        std::to_string(fingerprint),
        "differ in the source that they see, in their options or in their version");
    if (!rendezvous_.leads()) return follow();
    const auto stamp = takes_chunks(conversion_.path) ? stamp_of(conversion_) : std::nullopt;
    keeps_journal_ = stamp.has_value();
    StagingDir staging(conversion_, home(job_.is_inside),
                       mix(fingerprint, stamp ? *stamp : checksum(random_word())));
    try {
      lead(staging);
    } catch (const Error& error) {
      ignore_errors([&] {
        if (!staging.abandon(error.fault() != Fault::kDamaged && error.fault() != Fault::kInvalid))
          return;
        conversion_.log(Level::kWarning,
                        fmt::format("run the same command again to resume, or delete {}",
                                    quote(staging.path())));
      });
      throw;
    }
    ignore_errors([&] { staging.remove(); });
    rendezvous_.announce("");
  }

 private:
  std::string home(bool is_inside) const {
    return is_inside ? conversion_.path : parent_of(conversion_.path);
  }

  std::string path_of(size_t file) const { return join_path(staged_output_, outputs_[file].name); }

  bool is_new_file(const ChunkTask& task) const {
    return !task.is_journaled && task.chunk.size() == outputs_[task.chunk.file].size;
  }

  void lead(StagingDir& staging) {
    staged_output_ = staging.staged_output();
    Report earlier;
    for (const std::string& entry : staging.journal()) earlier.add(entry);
    earlier.sort();
    is_resumed_ = !earlier.chunks.empty();
    longest_ =
        takes_chunks(conversion_.path)
            ? round_up(4 * std::clamp(conversion_.io.max_memory, kBlockSize, kGiB / 4), kBlockSize)
            : INT64_MAX;
    const std::vector<ChunkTask> tasks =
        distribute_tasks(outputs_, earlier.chunks, longest_, rendezvous_);
    const std::vector<std::string> folders = prepare(tasks, staging.is_taken_over());
    WireWriter orders;
    orders.put(job_.is_inside ? 1 : 0);
    orders.put_text(file_name_of(staging.path()));
    orders.put(keeps_journal_ ? 1 : 0);
    orders.put(longest_);
    orders.put_text(Report{earlier.chunks, {}}.encode());
    rendezvous_.announce(orders.take());

    Report all{{}, std::move(earlier.crc_ranges)};
    for (const std::string& report : rendezvous_.collect(work(staging, tasks))) all.add(report);
    all.sort();
    std::vector<std::vector<uint64_t>> checksums;
    auto first = all.chunks.begin();
    for (size_t file = 0; file < outputs_.size(); ++file) {
      const auto last = std::ranges::upper_bound(all.chunks, file, {}, &Chunk::file);
      checksums.push_back(finish_file(file, {std::exchange(first, last), last}));
    }
    check_crcs(rendezvous_.announce(Report{{}, std::move(all.crc_ranges)}.encode()));
    constexpr int kSyncsInFlight = 16;
    run_tasks(conversion_.io, std::ssize(folders), kSyncsInFlight,
              [&](int64_t i, int) { store_.sync_folder(folders[static_cast<size_t>(i)]); });
    conversion_.io.check();
    job_.publish(staging, checksums);
  }

  void follow() {
    const std::string text = rendezvous_.announce("");
    WireReader orders(text);
    const std::string folder = home(orders.get<bool>());
    const StagingDir staging(store_, join_path(folder, orders.get_text()));
    staged_output_ = staging.staged_output();
    keeps_journal_ = orders.get<bool>();
    longest_ = orders.get();
    Report earlier;
    earlier.add(orders.get_text());
    await(staged_output_);
    rendezvous_.collect(
        work(staging, distribute_tasks(outputs_, earlier.chunks, longest_, rendezvous_)));
    check_crcs(rendezvous_.announce(""));
    rendezvous_.announce("");
  }

  // Waits until what another rank has made shows here.
  void await(const std::string& path, std::optional<int64_t> size = {}) const {
    const auto is_there = [&] {
      conversion_.io.check();
      const auto status = store_.status(path);
      return status && status->size == size.value_or(status->size);
    };
    if (comes_into_view(store_, path, is_there)) return;
    fail(Fault::kIo, "{} is missing, or has the wrong size. Does another program write there{}?",
         quote(path), rendezvous_.size() > 1 ? ", or do the ranks not share that folder" : "");
  }

  // Makes the folders, which it returns, and the files that are written in several chunks.
  std::vector<std::string> prepare(const std::vector<ChunkTask>& tasks, bool is_taken_over) const {
    std::set<std::string> folders = {staged_output_};  // Each comes before those in it.
    for (const Output& output : outputs_) {
      const std::string& name = output.name;
      for (size_t at = name.find('/'); at != std::string::npos; at = name.find('/', at + 1))
        folders.insert(join_path(staged_output_, name.substr(0, at)));
    }
    for (const std::string& folder : folders) store_.make_folder(folder);
    int64_t resumed = 0;
    for (const ChunkTask& task : tasks) {
      conversion_.io.check();
      const std::string path = path_of(task.chunk.file);
      if (task.is_journaled) resumed += task.chunk.size();
      if (is_new_file(task)) {
        if (is_taken_over) store_.remove(path);
      } else if (task.chunk.begin == 0 && !store_.status(path)) {
        store_.create(path, outputs_[task.chunk.file].size, FileUse::kBulk);
      }
    }
    if (resumed > 0) {
      conversion_.log(Level::kInfo, fmt::format("resuming: {} were written before, and are checked",
                                                format_bytes(resumed)));
    }
    return {folders.begin(), folders.end()};
  }

  // Writes this rank's chunks, and returns its report.
  std::string work(const StagingDir& staging, const std::vector<ChunkTask>& tasks) {
    constexpr int64_t kMostInFlight = 8;
    const IoOptions& io = conversion_.io;
    const std::unique_ptr<Lock> lock = staging.lock_for_writing();
    std::vector<const ChunkTask*> side_by_side;
    for (const ChunkTask& task : tasks) {
      if (task.rank != rendezvous_.rank()) continue;
      outputs_[task.chunk.file].is_alone ? run_task(staging, task, io)
                                         : side_by_side.push_back(&task);
    }
    const auto workers = static_cast<int>(std::clamp<int64_t>(
        std::min(io.max_memory / (8 * kMiB), std::ssize(side_by_side)), 1, kMostInFlight));
    run_tasks(io, std::ssize(side_by_side), workers, [&](int64_t index, int worker) {
      IoOptions share{std::max(1, io.threads / workers), io.max_memory / workers, io.progress};
      if (worker == 0) share.poll = io.poll;
      run_task(staging, *side_by_side[static_cast<size_t>(index)], share);
    });
    const MutexLock report_lock(mutex_);
    if (rendezvous_.size() > 1) add_journal_entry(staging);
    finished_.crc_ranges = open_crc_ranges();
    return std::exchange(finished_, {}).encode(true);
  }

  void run_task(const StagingDir& staging, const ChunkTask& task, const IoOptions& io) {
    Chunk chunk = task.chunk;
    const Output& output = outputs_[chunk.file];
    const std::string path = path_of(chunk.file);
    bool is_done = false;
    if (!is_new_file(task)) await(path);
    // A failure to read it is a reason to write it, and any other comes up again then.
    if (task.is_journaled)
      ignore_errors([&] { is_done = is_intact(*store_.open(path), output, chunk, io); });
    if (!is_done) {
      const auto file =
          is_new_file(task) ? store_.create(path, output.size, FileUse::kBulk) : reopen(chunk.file);
      write_chunk(*file, output, chunk, io);
    }
    if (!job_.wants_checksums) chunk.checksums = std::vector<uint64_t>();
    const MutexLock lock(mutex_);
    if (!is_done) {
      unjournaled_.chunks.push_back(chunk);
      unjournaled_bytes_ += chunk.size();
    }
    finished_.chunks.push_back(std::move(chunk));
    if (unjournaled_bytes_ >= longest_ / 2) add_journal_entry(staging);
  }

  std::unique_ptr<WriteFile> reopen(size_t file) const {
    auto opened = store_.reopen(path_of(file), outputs_[file].size);
    if (!opened) fail(Fault::kInvalid, "{} cannot be written in parts", quote(path_of(file)));
    return opened;
  }

  std::vector<CrcVerifier::Open> open_crc_ranges() const {
    const auto& verifier = conversion_.source->sources.verifier;
    return verifier ? verifier->open_crc_ranges() : std::vector<CrcVerifier::Open>();
  }

  void add_journal_entry(const StagingDir& staging) SK_REQUIRES(mutex_) {
    Report entry = std::exchange(unjournaled_, {});
    unjournaled_bytes_ = 0;
    if (!keeps_journal_ || entry.chunks.empty()) return;
    entry.crc_ranges = open_crc_ranges();
    staging.add_journal_entry(entry.encode());
  }

  // Returns the checksums of its blocks, if they are wanted.
  std::vector<uint64_t> finish_file(size_t file, std::span<const Chunk> chunks) const {
    const Output& output = outputs_[file];
    std::vector<uint64_t> checksums;
    int64_t at = 0;
    for (const Chunk& chunk : chunks) {
      at = chunk.begin == at ? chunk.end : -1;
      checksums.insert(checksums.end(), chunk.checksums.begin(), chunk.checksums.end());
    }
    if (chunks.empty() || at != output.size)
      fail(Fault::kInvalid, "the ranks did not write all of {}", quote(output.name));
    // Finishing also cuts off the padding of a last block, which an interruption may have left.
    if (chunks.size() > 1 || is_resumed_) {
      await(path_of(file));
      finish_crcs(*reopen(file), output, chunks, conversion_.io);
    }
    await(path_of(file), output.size);
    return checksums;
  }

  // No rank has read all of these CRC ranges, so each is now completed by one rank.
  void check_crcs(std::string_view encoded) const {
    const Sources& sources = conversion_.source->sources;
    Report report;
    report.add(encoded);
    const auto own = rendezvous_.share_of(report.crc_ranges, [](const CrcVerifier::Open& open) {
      return open.crc_range.end - open.crc_range.begin;
    });
    for (const CrcVerifier::Open& open : own) sources.verifier->adopt(sources, open);
    if (!own.empty()) sources.verifier->complete(sources, own, conversion_.io);
    rendezvous_.collect("");
  }

  const Conversion& conversion_;
  const WriteJob& job_;
  const std::vector<Output>& outputs_;
  Store& store_;
  FileRendezvous& rendezvous_;
  std::string staged_output_;
  bool keeps_journal_ = false;
  bool is_resumed_ = false;
  int64_t longest_ = 0;  // Of a chunk.

  Mutex mutex_;
  Report finished_ SK_GUARDED_BY(mutex_);
  Report unjournaled_ SK_GUARDED_BY(mutex_);
  int64_t unjournaled_bytes_ SK_GUARDED_BY(mutex_) = 0;
};

}  // namespace

void write_resumably(const Conversion& conversion, const WriteJob& job) {
  ResumableWriter(conversion, job).run();
}

}  // namespace shardkeep
