#include "export/native_output.h"

#include <map>

#include "catalog/attachments.h"
#include "catalog/copy_choice.h"
#include "engine/copies.h"
#include "engine/crc_verifier.h"
#include "export/resumable_writer.h"
#include "native/commit.h"
#include "native/index_file.h"
#include "native/rank_layout.h"
#include "native/writer.h"
#include "plan/write_plan.h"

namespace shardkeep::native {
namespace {

std::optional<Item> item_for(const Entry& entry, int rank) {
  if (keeps_copies(entry)) return entry.copies->of_rank(rank);
  if (entry.of_rank) return entry.of_rank(rank);
  return rank == 0 ? std::optional(entry.item) : std::nullopt;
}

// How a rank holds its copy, which is a full one or else some regions.
LocalLayout layout_of_copy(Spec spec, const std::vector<Region>& regions) {
  const bool is_full = regions == std::vector{Region::of(Box::whole(spec.shape))};
  spec.scope = Scope::kCopies;
  LocalLayout layout{std::move(spec), is_full ? Sharding(Whole{}) : Sharding(ByHand{}), {}};
  for (const Region& region : regions) layout.local_regions.push_back({region});
  return layout;
}

// What a rank would say if it had its items in memory. Ties have the same stand-in address.
Description describe_rank(const Conversion& conversion, int rank) {
  State state(rank);
  std::map<const void*, uint32_t> layouts;
  std::map<std::pair<const void*, int64_t>, std::byte> addresses;
  for (const Entry& entry : conversion.source->catalog.entries()) {
    const auto item = item_for(entry, rank);
    if (!item) continue;
    const Copies* copies = keeps_copies(entry) ? entry.copies.get() : nullptr;
    const void* maker = copies != nullptr ? static_cast<const void*>(copies) : item->spec.get();
    const auto [layout, added] = layouts.try_emplace(maker);
    if (added) {
      const Spec spec = conversion.spec_of(*item->spec);
      layout->second = copies != nullptr
                           ? state.adopt_layout(layout_of_copy(spec, copies->regions_of(rank)))
                           : state.add_layout(spec);
    }
    state.add_tensor(entry.name, layout->second,
                     &addresses[{copies != nullptr ? maker : item->content.get(), item->key}]);
  }
  state.finish();
  return describe(state);
}

Index index_for(const Conversion& conversion) {
  const Checkpoint& source = *conversion.source;
  NameSet differing;
  for (const Entry& entry : source.catalog.entries()) {
    if (entry.of_rank || keeps_copies(entry)) differing.insert(entry.name);
  }
  const int world_size = differing.empty() ? 1 : source.world_size;
  std::array<std::map<std::string, std::vector<int>>, kSections> senders;
  for (int rank = 0; rank < world_size; ++rank) {
    const Description description = describe_rank(conversion, rank);
    for (size_t section = 0; section < kSections; ++section)
      senders.at(section)[description.at(section)].push_back(rank);
  }
  Descriptions descriptions;
  for (size_t section = 0; section < kSections; ++section) {
    std::vector<Collapsed>& messages = descriptions.at(section);
    for (const auto& [bytes, ranks] : senders.at(section)) messages.push_back({bytes, ranks});
    std::ranges::sort(messages, {}, &Collapsed::ranks);
  }
  return plan_writes(descriptions, differing, world_size, 0).index;
}

// The files of all ranks of the output. Their bytes do not depend on the attempt.
class Converter {
 public:
  explicit Converter(const Conversion& conversion)
      : conversion_(conversion), store_(*conversion.store), index_(index_for(conversion)) {
    const Offsets offsets(index_);
    for (int rank = 0; rank < index_.world_size; ++rank) {
      RankLayout layout = layout_of(index_, offsets, rank);
      Payload& payload = payloads_.emplace_back(Payload{rank});
      for (auto& [number, image] : layout.files) {
        std::vector<Listed> items;
        for (ImageBox& box : image.boxes) {
          items.push_back(listed(box.id, rank));
          box.id = static_cast<uint32_t>(items.size() - 1);
        }
        payload.files.push_back({number, image.size(), std::ssize(image.header)});
        Output& output = job_.outputs.emplace_back(
            stored_file(fmt::format("{}.{}", rank, number), std::move(image), conversion.sources(),
                        std::move(items)));
        output.is_alone = rank == 0;
      }
      values_.push_back(std::move(layout.values));
    }
  }

  void run() {
    int64_t bytes = 0;
    for (const Output& output : job_.outputs) bytes += output.size;
    conversion_.announce(bytes);
    // An object store would copy what is moved, so there the files get their names at once.
    if (!takes_chunks(conversion_.path)) {
      return commit_files(
          [&](const std::string&, size_t i) -> Content { return job_.outputs[i].fill; });
    }
    job_.is_inside = job_.wants_checksums = true;
    job_.publish = [&](const StagingDir& staging, const auto& checksums) {
      const auto take = [&](const std::string& path, size_t i) -> Content {
        // A link leaves the staged output complete, to be resumed if the commit does not come.
        const std::string from = join_path(staging.staged_output(), job_.outputs[i].name);
        if (!store_.link(from, path)) store_.rename(from, path, Replace::kNo);
        return Present{checksums[i]};
      };
      commit_files(take);
    };
    try {
      write_resumably(conversion_, job_);
    } catch (const Error&) {
      if (conversion_.rendezvous->leads())
        ignore_errors([&] { store_.remove_folder(conversion_.path); });
      throw;
    }
  }

 private:
  using Content = decltype(Payload::File::content);

  Listed listed(uint32_t id, int rank) const {
    const Entry* entry = conversion_.source->catalog.find(index_.names[id]);
    return {entry->name, item_for(*entry, rank).value_or(Item{}), entry};
  }

  void commit_files(
      const std::function<Content(const std::string& path, size_t output)>& content_of) {
    const Checkpoint& source = *conversion_.source;
    const std::string& folder = conversion_.path;
    // The output is a checkpoint of the same step, so it can be put into a run's folder.
    Manifest manifest{Attempt::first(), source.step, index_.world_size, {}};
    if (source.guide) manifest.guide = source.guide->text(true);
    const std::string index_text = encode_index(index_);
    try {
      size_t next = 0;
      for (Payload payload : payloads_) {
        conversion_.io.check();
        std::string values;
        for (const uint32_t id : values_[static_cast<size_t>(payload.rank)])
          append_value(values, index_.names[id], listed(id, payload.rank).item.json());
        payload.values = values;
        if (payload.rank == 0) payload.index = index_text;
        for (Payload::File& file : payload.files) {
          const FileName name{Role::kData, payload.rank, manifest.attempt, file.number};
          file.content = content_of(name.in(folder), next++);
        }
        manifest.ranks.push_back(
            write_rank(store_, folder, manifest.attempt, payload, conversion_.io));
      }
      // Where there are chunks, write_resumably has checked the source.
      if (!takes_chunks(folder) && source.sources.verifier)
        source.sources.verifier->complete(source.sources, conversion_.io);
    } catch (...) {
      ignore_errors([&] {
        remove_files(store_, folder,
                     [&](const FileName& file) { return file.attempt == manifest.attempt; });
      });
      throw;
    }
    commit(store_, folder, manifest, 0, conversion_.replace);
  }

  const Conversion& conversion_;
  Store& store_;
  Index index_;
  WriteJob job_;
  std::vector<Payload> payloads_;              // With no content.
  std::vector<std::vector<uint32_t>> values_;  // By rank.
};

}  // namespace

void write(const Conversion& conversion) {
  if (conversion.rendezvous->leads()) {
    check_destination(*conversion.store, conversion.path, conversion.replace, "--force");
    remove_leftovers(*conversion.store, conversion.path);
  }
  Checkpoint source = *conversion.source;
  std::vector<Entry> entries = source.catalog.entries();
  list_attachments(entries);
  source.catalog = Catalog(std::move(entries));
  Conversion own = conversion;
  own.source = &source;
  Converter(own).run();
}

}  // namespace shardkeep::native
