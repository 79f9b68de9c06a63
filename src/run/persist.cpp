#include "run/persist.h"

#include <ranges>

#include "base/text.h"
#include "native/commit.h"
#include "native/index_file.h"
#include "native/keys.h"
#include "native/run.h"
#include "run/events.h"
#include "run/generation.h"
#include "run/sharing.h"
#include "store/machine.h"
#include "store/requests.h"

namespace shardkeep {
namespace {

using native::FileName;
using native::Role;

bool is_marker(const FileName& file) {
  return file.role == Role::kVoid || file.role == Role::kFailed;
}

std::string receipt_of(const SaveAttempt& target, int rank) {
  return FileName{Role::kReceipt, rank, target.attempt}.in(target.folder());
}

native::Manifest read_receipt(Store& store, const SaveAttempt& target, int rank) {
  const std::string path = receipt_of(target, rank);
  return native::decode_manifest(read_text(store, path), path);
}

// Writes a rank's marker of failure, unless the run has gone from its path.
void mark(Store& store, const SaveAttempt& target, int rank, Role role, std::string_view reason) {
  const FileName name{role, rank, target.attempt};
  const std::string folder = target.folder();
  ignore_errors([&] {
    if (!store.status(join_path(target.run, native::kGenerationName))) return;
    store.make_folder(folder);
    // A full disk may still take an empty file.
    if (!ignore_errors([&] { native::publish(store, folder, name, reason); })) {
      store.create(name.in(folder), 0, FileUse::kSmall);
    }
  });
}

// What the folder shows of an attempt.
struct FolderListing {
  std::vector<int> missing;  // The ranks without a receipt.
  std::optional<FileName> marker;
};

FolderListing look(Store& store, const SaveAttempt& target) {
  FolderListing listing;
  std::vector<bool> reported(static_cast<size_t>(target.world_size));
  for (const FileName& file : native::list_files(store, target.folder())) {
    if (file.attempt != target.attempt || file.rank >= target.world_size) continue;
    if (file.role == Role::kReceipt) reported[static_cast<size_t>(file.rank)] = true;
    if (is_marker(file)) listing.marker = file;
  }
  for (int rank = 0; rank < target.world_size; ++rank) {
    if (!reported[static_cast<size_t>(rank)]) listing.missing.push_back(rank);
  }
  return listing;
}

// The receipt is looked for before the manifest, since a commit removes it. A clean-up that was cut
// short may have left the receipt without its files.
bool is_written(Store& store, const SaveAttempt& target, int rank) {
  const auto check = [&] {
    native::Manifest receipt = read_receipt(store, target, rank);
    for (native::RankRecord& own : receipt.ranks) own.host.clear();  // Its files must be here.
    native::check_sizes(store, target.folder(), receipt);
  };
  return passes(check) || is_committed(store, target);
}

// A save with overwrite=True must not put NaN in the place of finite weights.
void check_replaces_no_finite(Store& store, const SaveAttempt& target,
                              const native::Manifest& manifest) {
  if (target.replace == Replace::kNo || manifest.non_finite.empty()) return;
  const auto stored = native::find_manifest(store, target.folder());
  if (!stored || !stored->non_finite.empty()) return;
  fail(Fault::kInvalid,
       "{} has NaN or Inf, so this save does not replace {}, whose weights are finite. Save it "
       "under another step",
       quote(manifest.non_finite), quote(target.folder()));
}

Commitment commit_from_receipts(Store& store, const SaveAttempt& target, int rank,
                                const Guard& guard) {
  std::vector<native::Manifest> receipts(static_cast<size_t>(target.world_size));
  try {
    for_each_request(target.run, target.world_size, [&](int64_t other) {
      receipts[static_cast<size_t>(other)] = read_receipt(store, target, static_cast<int>(other));
    });
  } catch (const Error& error) {
    if (error.fault() == Fault::kNotFound) return {};  // Another rank was first.
    if (error.fault() != Fault::kDamaged) throw;
    // A power cut may leave its name without its content. That rank's agent writes it again.
    const auto unread =
        std::ranges::find_if(receipts, [](const auto& r) { return r.ranks.empty(); });
    return {{}, false, {static_cast<int>(unread - receipts.begin())}};
  }
  native::Manifest manifest = join_receipts(std::move(receipts));
  check_replaces_no_finite(store, target, manifest);
  const bool by_us = native::commit(store, target.folder(), manifest, rank, target.replace, [&] {
    guard();
    check_admitted(store, target);
  });
  return by_us ? Commitment{std::move(manifest), true, {}} : Commitment();
}

// The rank that failed may try again, which starts with removing `marker`. While that is there,
// nobody can have seen all receipts, so a receipt that is gone by then will not be relied on.
void withdraw(Store& store, const SaveAttempt& target, int rank, const FileName& marker) {
  const std::string receipt = receipt_of(target, rank);
  const std::string text = read_text(store, receipt);
  store.remove(receipt);
  if (store.status(marker.in(target.folder()))) {
    discard_own_files(store, target.folder(), target.attempt, rank);
  } else {
    native::publish(store, target.folder(), {Role::kReceipt, rank, target.attempt}, text);
  }
}

[[noreturn]] void fail_as_marked(Store& store, const SaveAttempt& target, const FileName& marker,
                                 std::span<const int> ranks, const Remover& remover) {
  const std::string folder = target.folder();
  std::string reason;
  ignore_errors([&] { reason = printable(read_text(store, marker.in(folder))); });
  if (marker.role == Role::kVoid) {
    remover([&] {
      for (const int rank : ranks) ignore_errors([&] { withdraw(store, target, rank, marker); });
      if (std::ssize(ranks) < target.world_size) return;  // Others have yet to see the marker.
      native::remove_files(store, folder,
                           [&](const FileName& file) { return file.attempt == target.attempt; });
    });
  }
  fail(Fault::kIo, "rank {} failed{}{}", marker.rank, reason.empty() ? "" : ": ", reason);
}

void remove_markers(Store& store, const SaveAttempt& target, std::optional<int> rank) {
  for (const FileName& file : native::list_files(store, target.folder())) {
    if (file.attempt == target.attempt && is_marker(file) &&
        file.rank == rank.value_or(file.rank)) {
      store.remove(file.in(target.folder()));
    }
  }
}

}  // namespace

native::Manifest receipt_for(const SaveAttempt& target, native::RankRecord record,
                             const Marks& marks, std::string_view index) {
  const bool is_first = record.rank == 0;
  if (target.node_local) record.host = host_name();
  native::Manifest receipt{target.attempt,
                           target.step,
                           target.world_size,
                           {std::move(record)},
                           target.metrics,
                           marks.rescued,
                           is_first ? target.guide : "",
                           marks.non_finite};
  if (is_first && target.node_local)
    receipt.keys = native::keys_of(native::decode_index(index, target.world_size, "the index"));
  return receipt;
}

native::Manifest join_receipts(std::vector<native::Manifest> receipts) {
  std::ranges::stable_sort(receipts, {}, [](const auto& one) { return one.ranks.at(0).rank; });
  native::Manifest manifest = std::move(receipts.at(0));  // Rank 0's metrics and guide count.
  for (native::Manifest& receipt : std::span(receipts).subspan(1)) {
    if (receipt.ranks[0].rank == manifest.ranks.back().rank) continue;
    manifest.ranks.push_back(std::move(receipt.ranks[0]));
    manifest.rescued = manifest.rescued && receipt.rescued;
    if (manifest.non_finite.empty()) manifest.non_finite = std::move(receipt.non_finite);
  }
  return manifest;
}

bool is_committed(Store& store, const SaveAttempt& target) {
  return native::is_committed(store, target.folder(), target.attempt);
}

void check_admitted(Store& store, const SaveAttempt& target) {
  check_admitted(store, target.run, target.mount, target.attempt);
}

void record_commit(Store& store, const std::string& run, const native::Manifest& manifest) {
  std::string message = fmt::format("{} from {}", manifest.rescued ? "rescued" : "committed",
                                    count_of(manifest.world_size, "rank"));
  if (!manifest.non_finite.empty())
    message += fmt::format("; {} has NaN or Inf", quote(manifest.non_finite));
  record_event(
      store, run,
      {manifest.rescued ? EventKind::kRescue : EventKind::kCommit, manifest.step, message});
}

bool is_overtaken(Store& store, const SaveAttempt& target) {
  const std::vector<native::StepFolder> steps = native::list_steps(store, target.run);
  for (const native::StepFolder& step : std::views::reverse(steps)) {
    if (step.step < target.step) break;
    if (!step.counts()) continue;
    const auto stored = native::find_manifest(store, step.path);
    if (step.step == target.step) {
      return target.replace == Replace::kNo ||
             (stored && native::is_later({.attempt = stored->attempt}, target.attempt));
    }
    if (stored && stored->non_finite.empty()) return true;
  }
  return false;
}

void write_with_receipt(Store& store, const SaveAttempt& target, const Retention& retention,
                        const native::Payload& payload, bool rescued, const IoOptions& io,
                        const std::function<std::string()>& inspect) {
  const std::string folder = target.folder();
  const int rank = payload.rank;
  // From here on, a failure does not rule out that there is a receipt, so the files have to stay.
  const auto or_mark_failed = [&](const std::function<void()>& work) {
    try {
      work();
    } catch (const Error& error) {
      mark_failed(store, target, rank, error.what());
      throw;
    }
  };
  bool written = false;
  or_mark_failed([&] {
    written = is_written(store, target, rank);
    if (written) remove_markers(store, target, rank);
  });
  if (written) return;
  native::RankRecord record;
  Marks marks{rescued};
  try {
    if (!store.make_folder(folder)) discard_own_files(store, folder, target.attempt, rank);
    record = native::write_rank(store, folder, target.attempt, payload, io,
                                linker_for(store, target, retention, rescued, io));
    marks.non_finite = inspect();
  } catch (const std::exception& error) {
    void_attempt(store, target, rank, error.what());
    throw;
  }
  or_mark_failed([&] {
    // In a node-local folder it may be all that tells of an accepted save, so it is synced.
    native::put(
        store, receipt_of(target, rank),
        native::encode_manifest(receipt_for(target, record, marks, payload.index)),
        {folder, rank, target.attempt, target.node_local ? Sync::kYes : Sync::kNo, Replace::kYes});
  });
}

void void_attempt(Store& store, const SaveAttempt& target, int rank, std::string_view reason) {
  discard_own_files(store, target.folder(), target.attempt, rank);
  if (target.world_size > 1) {
    mark(store, target, rank, Role::kVoid, reason);
  } else {
    ignore_errors([&] { store.remove_folder(target.folder()); });
  }
}

void mark_failed(Store& store, const SaveAttempt& target, int rank, std::string_view reason) {
  if (target.world_size > 1) mark(store, target, rank, Role::kFailed, reason);
}

void clear_markers(Store& store, const SaveAttempt& target) {
  remove_markers(store, target, std::nullopt);
}

void discard_own_files(Store& store, const std::string& folder, const native::Attempt& attempt,
                       int rank) {
  ignore_errors([&] {
    for (const FileName& file : native::list_files(store, folder)) {
      if (file.attempt == attempt && file.rank == rank) store.remove(file.in(folder));
    }
  });
}

void discard_displaced(Store& store, const SaveAttempt& target) {
  const auto ours = [&](const FileName& file) { return file.attempt == target.attempt; };
  // Another node may have passed the fence just before it closed.
  for (const FileName& file : native::list_files(store, target.run)) {
    if (ours(file)) store.remove(file.in(target.run));
  }
  // A manifest that cannot be read may be this attempt's.
  if (native::has_manifest(store, target.folder()) &&
      native::read_manifest(store, target.folder()).attempt == target.attempt) {
    return;
  }
  native::remove_files(store, target.folder(), ours);
}

std::vector<int> ranks_without_receipt(Store& store, const SaveAttempt& target) {
  return look(store, target).missing;
}

Commitment try_commit(Store& store, const SaveAttempt& target, std::span<const int> ranks,
                      bool may_retry, const Guard& guard, const Remover& remover) {
  FolderListing listing = look(store, target);
  if (listing.marker && may_retry) return {{}, false, {listing.marker->rank}};
  if (listing.marker) fail_as_marked(store, target, *listing.marker, ranks, remover);
  try {
    if (auto manifest = native::manifest_if_committed(store, target.folder(), target.attempt)) {
      // The committer may not have come that far.
      store.sync_folder(target.folder());
      return {std::move(manifest), false, {}};
    }
    check_admitted(store, target);
    if (listing.missing.empty()) return commit_from_receipts(store, target, ranks[0], guard);
  } catch (const Error& error) {
    if (error.fault() != Fault::kDisplaced) mark_failed(store, target, ranks[0], error.what());
    throw;
  }
  return {{}, false, std::move(listing.missing)};
}

}  // namespace shardkeep
