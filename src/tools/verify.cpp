#include "tools/verify.h"

#include <map>
#include <set>

#include "base/text.h"
#include "base/wire.h"
#include "engine/compare.h"
#include "engine/copies.h"
#include "engine/crc_verifier.h"
#include "engine/finite.h"
#include "engine/read.h"

namespace shardkeep {
namespace {

// The damage to one file.
struct FileDamage {
  size_t damage;
  std::vector<std::pair<int64_t, int64_t>> ranges;  // Ascending.

  bool reaches(const Piece& piece, int64_t item) const {
    const Dims last = index_at(piece.box, piece.box.volume() - 1);
    const int64_t end = piece.offset + offset_of(last, piece.box.offset, piece.strides) + item;
    const auto range =
        std::ranges::upper_bound(ranges, piece.offset, {}, [](const auto& r) { return r.second; });
    return range != ranges.end() && range->first < end;
  }
};

// Lists every stored tensor, with each rank's own and each copy.
std::vector<Listed> all_tensors(const Checkpoint& checkpoint) {
  std::vector<Listed> tensors;
  const auto add = [&](const Entry& entry, const std::optional<Item>& item) {
    if (item && item->spec->bytes() > 0) tensors.push_back({entry.name, *item, &entry});
  };
  for (const Entry& entry : checkpoint.catalog.entries()) {
    for (int number = 0; entry.copies && number < entry.copies->count(); ++number)
      add(entry, entry.copies->numbered(number));
    if (!entry.of_rank && !entry.copies) add(entry, entry.item);
    for (int rank = 0; entry.of_rank && rank < checkpoint.world_size; ++rank)
      add(entry, entry.of_rank(rank));
  }
  return tensors;
}

// Shows a range of one file, from a multiple of kBlockSize, as a file.
class Excerpt : public Files {
 public:
  Excerpt(Files& store, const Source& whole, int64_t begin, int64_t end)
      : store_(store), whole_(whole), begin_(begin), source_(whole) {
    source_.size = end - begin;
    if (!whole.checksums) return;
    source_.checksums = [&whole, begin] {
      return whole.checksums().subspan(static_cast<size_t>(begin / kBlockSize));
    };
  }

  const Source& source() const { return source_; }

  std::unique_ptr<ReadFile> open(const std::string& /*path*/) override {
    return std::make_unique<Part>(open_source(store_, whole_), begin_, source_.size);
  }
  bool is_remote(const std::string& path) override { return store_.is_remote(path); }

 private:
  class Part : public ReadFile {
   public:
    Part(std::unique_ptr<ReadFile> file, int64_t begin, int64_t size)
        : file_(std::move(file)), begin_(begin), size_(size) {}
    int64_t size() const override { return size_; }
    void read(int64_t offset, std::span<std::byte> out) const override {
      file_->read(begin_ + offset, out);
    }

   private:
    std::unique_ptr<ReadFile> file_;
    int64_t begin_;
    int64_t size_;
  };

  Files& store_;
  const Source& whole_;
  int64_t begin_;
  Source source_;
};

class Verifier {
 public:
  Verifier(const Checkpoint& checkpoint, const IoOptions& io, FileRendezvous& rendezvous)
      : checkpoint_(checkpoint),
        sources_(checkpoint.sources),
        io_(io),
        rendezvous_(rendezvous),
        tensors_(all_tensors(checkpoint)) {}

  Verdict run(const VerifyOptions& options) && {
    std::vector<Listed> floats;
    std::ranges::copy_if(tensors_, std::back_inserter(floats), [&](const Listed& tensor) {
      return options.finite && tensor.entry->tied_to.empty() &&
             may_be_non_finite(tensor.item.spec->dtype);
    });
    int64_t bytes = stored_bytes(checkpoint_);
    for (const Listed& tensor : floats) bytes += tensor.item.spec->bytes();
    for (const SecondCopy& second : checkpoint_.second_copies) bytes += second.item.spec->bytes();
    if (options.announce) options.announce(bytes / rendezvous_.size());

    rendezvous_.check_same(
        fmt::format("{} {} {} {} {}", SHARDKEEP_VERSION, checkpoint_.identity, tensors_.size(),
                    bytes, sources_.files.size()),
        "differ in the checkpoint that they see, in their options or in their version");
    locate_pieces();
    check_files();
    for (size_t i = 0; i < checkpoint_.metadata_checks.size(); ++i) {
      io_.check();
      if (rendezvous_.owner(static_cast<int64_t>(i), std::ssize(checkpoint_.metadata_checks)) ==
          rendezvous_.rank())
        attempt(checkpoint_.metadata_checks[i]);
    }
    pool_damage();
    if (!file_damage_.empty()) name_tensors();
    list_unchecked();
    if (verdict_.damage.empty()) {
      attempt([&] { compare_second_copies(); });
      attempt([&] { check_finite(own_share(floats)); });
      pool_damage();
    } else if (options.finite) {
      verdict_.unchecked.emplace_back("whether the values are finite, as they cannot all be read");
    }
    for (const Note& note : checkpoint_.notes) {
      if (note.is_damage) record(note.text);
      if (note.is_gap && !note.is_damage) verdict_.unchecked.push_back(note.text);
    }
    return std::move(verdict_);
  }

 private:
  // One cause, such as a missing meta file, may show in several checks.
  size_t record(const std::string& message) {
    const auto [found, added] = numbers_.emplace(message, verdict_.damage.size());
    if (added) verdict_.damage.push_back({message, {}});
    return found->second;
  }

  void blame(size_t damage, const std::string& name) {
    std::vector<std::string>& names = verdict_.damage[damage].tensors;
    if (names.empty() || names.back() != name) names.push_back(name);
  }

  std::optional<size_t> attempt(const std::function<void()>& check) {
    const auto error = capture_error(check);
    if (error && error->is_inconclusive()) throw Error(*error);
    return error ? std::optional(record(error->what())) : std::nullopt;
  }

  // Returns this rank's share, by bytes, of things that have an `item`.
  template <typename Thing>
  std::vector<Thing> own_share(const std::vector<Thing>& things) const {
    return rendezvous_.share_of(things,
                                [](const Thing& thing) { return thing.item.spec->bytes(); });
  }

  // Adds what the other ranks have found.
  void pool_damage() {
    if (rendezvous_.size() == 1) return;
    WireWriter out;
    for (const auto& [message, tensors] : verdict_.damage) {
      out.put_text(message);
      out.put(std::ssize(tensors));
      for (const std::string& name : tensors) out.put_text(name);
    }
    for (const std::string& text : rendezvous_.exchange(out.take())) {
      for (WireReader in(text); !in.done();) {
        std::vector<std::string>& names =
            verdict_.damage[record(std::string(in.get_text()))].tensors;
        const std::set<std::string, std::less<>> known(names.begin(), names.end());
        for (int64_t count = in.get(); count > 0; --count) {
          if (const std::string_view name = in.get_text(); !known.contains(name))
            names.emplace_back(name);
        }
      }
    }
  }

  // Locates every piece, because a reader may learn of a CRC range only then.
  void locate_pieces() {
    if (std::ranges::none_of(sources_.files, [](const Source& file) { return !!file.crc_ranges; }))
      return;
    for (const Listed& tensor : tensors_) {
      io_.check();
      const auto failed = attempt(
          [&] { tensor.item.pieces(Box::whole(tensor.item.spec->shape), [](const Piece&) {}); });
      if (failed) blame(*failed, tensor.name);
    }
  }

  static bool has_crcs(const Source& file) {
    return file.crc_ranges && !file.crc_ranges->meeting(0, file.size).empty();
  }

  // The files' blocks are distributed in order, so a large file is shared too.
  void check_files() {
    const auto blocks_of = [](const Source& file) {
      return file.is_file() ? std::max<int64_t>(1, ceil_div(file.size, kBlockSize)) : 0;
    };
    int64_t total = 0;
    for (const Source& file : sources_.files) total += blocks_of(file);
    WireWriter found;
    int64_t first = rendezvous_.quota(total) * rendezvous_.rank();  // From the start of the file.
    for (uint32_t id = 0; id < sources_.files.size(); ++id) {
      const Source& file = sources_.files[id];
      const int64_t begin = std::max<int64_t>(first, 0);
      const int64_t end = std::min(first + rendezvous_.quota(total), blocks_of(file));
      if (begin < end)
        check_range(id, begin * kBlockSize, std::min(end * kBlockSize, file.size), found);
      first -= blocks_of(file);
    }
    std::map<uint32_t, std::string> failures;
    for (const std::string& text : rendezvous_.exchange(found.take())) {
      for (WireReader in(text); !in.done();) {
        const auto id = in.get<uint32_t>();
        if (const std::string_view failure = in.get_text(); !failure.empty())
          failures.emplace(id, failure);
        const int64_t begin = in.get();
        file_damage_[id].ranges.emplace_back(begin, in.get());
      }
    }
    for (auto& [id, damaged] : file_damage_) {
      if (const auto failure = failures.find(id); failure != failures.end()) {
        damaged = {record(failure->second), {{0, INT64_MAX}}};
        continue;
      }
      const Source& file = sources_.files.at(id);
      const bool is_zip = has_crcs(file);
      damaged.damage =
          record(fmt::format("{} ({}) is damaged: wrong {} in {}, from byte {}", quote(file.path),
                             file.role, is_zip ? "CRC" : "checksum",
                             count_of(std::ssize(damaged.ranges), is_zip ? "zip member" : "block"),
                             damaged.ranges[0].first));
    }
  }

  void check_range(uint32_t id, int64_t begin, int64_t end, WireWriter& found) const {
    const Source& file = sources_.files[id];
    const auto report = [&](std::string_view failure, int64_t from, int64_t to) {
      found.put(id);
      found.put_text(failure);
      found.put(from);
      found.put(to);
    };
    try {
      if (has_crcs(file)) {
        for (const CrcRange& crc_range : find_broken_ranges(*sources_.store, file, begin, end, io_))
          report("", crc_range.begin, crc_range.end);
        return;
      }
      Excerpt excerpt(*sources_.store, file, begin, end);
      for (const int64_t block : find_damaged_blocks(excerpt, excerpt.source(), io_))
        report("", begin + (block * kBlockSize), begin + ((block + 1) * kBlockSize));
    } catch (const Error& error) {
      if (error.is_inconclusive()) throw;
      report(error.what(), begin, end);
    }
  }

  void name_tensors() {
    for (const Listed& tensor : tensors_) {
      const Spec& spec = *tensor.item.spec;
      passes([&] {
        tensor.item.pieces(Box::whole(spec.shape), [&](const Piece& piece) {
          const auto damaged = file_damage_.find(piece.source);
          if (damaged != file_damage_.end() &&
              damaged->second.reaches(piece, size_of(spec.dtype))) {
            blame(damaged->second.damage, tensor.name);
          }
        });
      });
    }
  }

  void list_unchecked() {
    std::vector<std::string> bare;
    for (const Source& file : sources_.files) {
      if (file.is_file() && !file.checksums && !has_crcs(file))
        bare.push_back(file_name_of(file.path));
    }
    if (std::ssize(bare) == stored_files(checkpoint_) && !bare.empty()) {
      verdict_.unchecked.push_back(fmt::format(
          "the values of the tensors, as this {} checkpoint has no checksums", checkpoint_.format));
    } else if (!bare.empty()) {
      verdict_.unchecked.push_back(
          fmt::format("the bytes of {}, for which there are no checksums", quote_some(bare)));
    }
    std::ranges::copy(checkpoint_.unchecked, std::back_inserter(verdict_.unchecked));
  }

  void compare_second_copies() {
    std::vector<Pair> pairs;
    std::vector<std::string> unequal;
    const std::vector<SecondCopy> second_copies = own_share(checkpoint_.second_copies);
    for (const auto& [name, item, copy] : second_copies) {
      const DType dtype = copy.spec->dtype;
      const bool castable =
          dtype == item.spec->dtype || (is_float(dtype) && is_float(item.spec->dtype));
      if (!castable || item.spec->shape != copy.spec->shape) {
        unequal.push_back(name);
      } else {
        pairs.push_back({name,
                         {&sources_, &item},
                         {&sources_, &copy},
                         Region::of(Box::whole(item.spec->shape)),
                         dtype});
      }
    }
    const std::vector<Mismatch> found = compare(pairs, io_);
    for (size_t i = 0; i < pairs.size(); ++i) {
      // Casts do not agree on the bits of a NaN.
      if (found[i].count > found[i].both_nan) unequal.emplace_back(pairs[i].name);
    }
    if (unequal.empty()) return;
    const size_t damage = record(fmt::format(
        "the files have two copies of {} that differ, so they may not all be from one save",
        count_of(std::ssize(unequal), "weight")));
    for (const std::string& name : unequal) blame(damage, "model/" + escape_key(name));
  }

  void check_finite(const std::vector<Listed>& floats) {
    const std::vector<NonFinite> found = find_non_finite(sources_, floats, io_);
    for (size_t i = 0; i < floats.size(); ++i) {
      if (found[i].nans + found[i].infinities == 0) continue;
      const Dims first = index_at(Box::whole(floats[i].item.spec->shape), found[i].first);
      blame(record(fmt::format("{} is not finite: {} NaN and {} Inf, the first at {}",
                               quote(floats[i].name), found[i].nans, found[i].infinities,
                               to_string(first))),
            floats[i].name);
    }
  }

  const Checkpoint& checkpoint_;
  const Sources& sources_;
  const IoOptions& io_;
  FileRendezvous& rendezvous_;
  std::vector<Listed> tensors_;
  Verdict verdict_;
  std::map<std::string, size_t> numbers_;
  std::map<uint32_t, FileDamage> file_damage_;
};

}  // namespace

int64_t stored_bytes(const Checkpoint& checkpoint) {
  int64_t bytes = 0;
  for (const Source& source : checkpoint.sources.files) bytes += source.is_file() ? source.size : 0;
  return bytes;
}

int64_t stored_files(const Checkpoint& checkpoint) {
  return std::ranges::count_if(checkpoint.sources.files, &Source::is_file);
}

Verdict verify(const Checkpoint& checkpoint, const IoOptions& io, const VerifyOptions& options) {
  return Verifier(checkpoint, io, *options.rendezvous).run(options);
}

}  // namespace shardkeep
