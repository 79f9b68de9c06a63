#include "commit/survey.h"

#include <set>

#include "base/text.h"
#include "native/run.h"
#include "node/slot_header.h"

namespace shardkeep {
namespace {

// What one folder has of one attempt.
struct FolderContent {
  native::Attempt attempt;
  int world_size = 0;  // From its manifest, if the folder has that.
  bool superseded = false;
  std::vector<int> ranks;
  std::vector<std::string> receipts;
};

void put_contents(WireWriter& out, Store& store, int64_t step, const std::string& folder,
                  const Generation& generation) {
  std::map<std::string, FolderContent> contents;
  const auto content_of = [&](const native::Attempt& attempt) -> FolderContent& {
    return contents.try_emplace(attempt.text(), FolderContent{attempt}).first->second;
  };
  passes([&] {
    const native::Manifest manifest = native::read_manifest(store, folder);
    FolderContent& content = content_of(manifest.attempt);
    content.world_size = manifest.world_size;
    content.superseded = store.status(join_path(folder, native::kSupersededName)).has_value();
  });
  const std::vector<native::FileName> files = native::list_files(store, folder);
  for (const native::FileName& file : files) {
    if (file.role == native::Role::kMeta) content_of(file.attempt).ranks.push_back(file.rank);
  }
  for (const native::FileName& file : files) {
    if (file.role != native::Role::kReceipt || !generation.admits(file.attempt)) continue;
    passes([&] {
      std::string text = read_text(store, file.in(folder));
      const native::Manifest receipt = native::decode_manifest(text, file.in(folder));
      FolderContent& content = content_of(file.attempt);
      content.receipts.push_back(std::move(text));
      // Now, since other folders will delete older steps on the strength of it.
      if (!passes([&] { native::check_sizes(store, folder, receipt); }))
        std::erase(content.ranks, file.rank);
    });
  }
  for (auto& [name, content] : contents) {
    std::ranges::sort(content.ranks);
    out.put(step);
    put_attempt(out, content.attempt);
    out.put(content.world_size);
    out.put(content.superseded ? 1 : 0);
    out.put_list(content.ranks);
    out.put(std::ssize(content.receipts));
    for (const std::string& receipt : content.receipts) out.put_text(receipt);
  }
}

// What all folders have of one attempt.
struct AttemptContent {
  StepState step_state;
  int world_size = 0;
  size_t marks = 0;
  std::set<int> ranks;
  std::vector<std::string_view> receipts;

  void add(WireReader& in, const std::vector<int>& senders) {
    if (const int size = in.get<int>()) {
      world_size = size;
      step_state.seen_by.insert(step_state.seen_by.end(), senders.begin(), senders.end());
    }
    if (in.get<bool>()) marks += senders.size();
    for (const int rank : in.get_list<std::vector<int>>()) ranks.insert(rank);
    for (int64_t left = in.get(); left > 0; --left) receipts.push_back(in.get_text());
  }

  // Returns whether it is committed.
  bool conclude(size_t lookers) {
    if (step_state.seen_by.empty()) {
      if (receipts.empty()) return false;
      std::vector<native::Manifest> all;
      all.reserve(receipts.size());
      for (const std::string_view text : receipts)
        all.push_back(native::decode_manifest(text, "a receipt"));
      const native::Manifest& joined = step_state.receipts.emplace(join_receipts(std::move(all)));
      world_size = joined.world_size;
      if (std::ssize(joined.ranks) != world_size) return false;
    }
    for (int rank = 0; rank < world_size; ++rank) {
      if (!ranks.contains(rank)) step_state.lacking.push_back(rank);
    }
    step_state.superseded = marks > 0;
    step_state.is_known_to_all = step_state.seen_by.size() == lookers && marks % lookers == 0;
    return true;
  }
};

}  // namespace

StepFolders step_folders(Store& store, const std::string& run) {
  StepFolders folders;
  for (const std::string& name : store.list(run)) {
    if (const auto step = native::parse_step_folder_name(name))
      folders[*step] = join_path(run, name);
  }
  return folders;
}

Survey survey_steps(Store& store, bool look, const std::function<StepFolders()>& list,
                    const Generation& generation, Group& group, const Phase& phase) {
  WireWriter out;
  const auto problem = capture_error([&] {
    if (!look) return;
    for (const auto& [step, folder] : list()) put_contents(out, store, step, folder, generation);
  });
  const size_t lookers = agree<Vote>(group, phase, problem, look).sum;
  const std::vector<Collapsed> views = gather_distinct(group, out.take(), phase);
  std::map<std::pair<int64_t, std::string>, AttemptContent> all;
  for (const Collapsed& view : views) {
    for (WireReader in(view.bytes); !in.done();) {
      const StepState found{in.get(), get_attempt(in)};
      all.try_emplace({found.step, found.attempt.text()}, AttemptContent{found})
          .first->second.add(in, view.ranks);
    }
  }
  // Two attempts at a step come of a crash while one replaced the other, or of a node that was
  // away.
  const auto merit = [&](const StepState& one) {
    return std::tuple(one.lacking.empty(), one.attempt.job == generation.job,
                      generation.admits(one.attempt), !one.superseded, -std::ssize(one.lacking),
                      one.attempt.serial);
  };
  Survey survey;
  std::vector<StepState>& step_states = survey.step_states;
  for (auto& [key, contents] : all) {
    if (!contents.conclude(lookers)) {
      if (!contents.receipts.empty()) survey.undecided.push_back(contents.step_state.attempt);
    } else if (step_states.empty() || step_states.back().step != key.first) {
      step_states.push_back(std::move(contents.step_state));
    } else if (merit(contents.step_state) > merit(step_states.back())) {
      step_states.back() = std::move(contents.step_state);
    }
  }
  return survey;
}

native::Manifest manifest_of(const StepState& step_state, Store& store, const std::string& folder,
                             Group& group, const Phase& phase) {
  if (step_state.receipts) return *step_state.receipts;
  const std::string path = join_path(folder, native::kManifestName);
  std::string text;
  run_collectively(group, phase, [&] {
    if (group.rank() == step_state.seen_by[0]) text = read_text(store, path);
  });
  for (Collapsed& sent : gather_distinct(group, text, phase)) {
    if (!sent.bytes.empty()) text = std::move(sent.bytes);
  }
  return native::decode_manifest(text, path);
}

std::string describe_lack(const StepState& step_state, const native::Manifest& manifest) {
  std::set<std::string> hosts;
  for (const int rank : step_state.lacking)
    hosts.insert(manifest.ranks.at(static_cast<size_t>(rank)).host);
  hosts.erase("");
  return fmt::format("no node of this job has the files of {}{}", format_ranks(step_state.lacking),
                     hosts.empty() ? ""
                                   : ", which were saved on " +
                                         quote_some(std::vector(hosts.begin(), hosts.end())));
}

}  // namespace shardkeep
