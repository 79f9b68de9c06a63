#include "load/census.h"

#include <numeric>

#include "base/numbers.h"
#include "base/text.h"
#include "formats/common/search.h"
#include "kernels/checksum.h"
#include "store/machine.h"

namespace shardkeep {
namespace {

// A reader that is given one rank's folder looks into those beside it, and for a config beside
// their parent. So from the n-th folder above, a path may go down by kReach - n names.
constexpr size_t kReach = 3;

std::vector<std::string> folder_and_parents(std::string folder) {
  while (folder.size() > 1 && folder.back() == '/') folder.pop_back();
  std::vector<std::string> folders = {folder};
  while (folders.size() < kReach) folders.push_back(parent_of(folders.back()));
  return folders;
}

std::string below(const std::string& folder, const std::string& names) {
  return names.empty() ? folder : join_path(folder, names);
}

// Writes what `tell` does, or else its error.
void put_outcome(WireWriter& out, const std::function<void(WireWriter&)>& tell) {
  WireWriter told;
  const auto problem = capture_error([&] { tell(told); });
  out.put(problem ? static_cast<int>(problem->fault()) + 1 : 0);
  out.put_text(problem ? problem->what() : told.take());
}

void add_ranks(std::vector<int>& to, const std::vector<int>& ranks) {
  const auto middle = to.insert(to.end(), ranks.begin(), ranks.end());
  std::inplace_merge(to.begin(), middle, to.end());
}

}  // namespace

Census::Census(std::shared_ptr<Store> store, const std::string& own, Mark mark, Group& group,
               const Phase& phase)
    : store_(std::move(store)),
      mark_(std::move(mark)),
      group_(group),
      phase_(phase),
      peers_(group, [this](const std::string& path) { return store_->open(own_path(path)); }, phase,
             {.checks = true, .convene = [this](std::string_view request) { answer(request); }}) {
  std::optional<FileStatus> found;
  const auto problem = capture_error([&] {
    found = store_->status(own);
    // Containers, and machines that were cloned, may share either one of these.
    if (!store_->is_remote(own)) disk_ = machine_identity() + host_name();
  });
  const bool is_file = on_any_rank(group, phase, found && !found->is_folder, problem);
  const std::string folder = is_file ? parent_of(own) : own;
  machines_ = gather_distinct(group, host_name() + ":" + folder, phase);
  own_folders_ = folder_and_parents(folder);
  std::vector<Collapsed> spellings = gather_distinct(group, (found ? "+" : "-") + folder, phase);
  std::ranges::stable_partition(spellings,
                                [](const Collapsed& one) { return one.bytes[0] == '+'; });
  folders_ = folder_and_parents(spellings[0].bytes.substr(1));
  path_ = below(folders_[0], is_file ? file_name_of(own) : "");
}

std::pair<size_t, std::string> Census::locate(const std::string& path) const {
  if (const auto same = std::ranges::find(folders_, path); same != folders_.end())
    return {same - folders_.begin(), ""};
  for (size_t up = 0; up < folders_.size(); ++up) {
    const std::string start = join_path(folders_[up], "");
    if (!path.starts_with(start)) continue;
    std::string names;
    size_t depth = 0;
    bool stays = path.find('\0') == std::string::npos;
    for (size_t at = start.size(), end = 0; at < path.size(); at = end + 1) {
      end = std::min(path.find('/', at), path.size());
      const std::string name = path.substr(at, end - at);
      if (name.empty() || name == ".") continue;
      stays = stays && name != "..";
      names = join_path(names, name);
      ++depth;
    }
    if (stays && (up == 0 || up + depth <= kReach)) return {up, names};
  }
  fail(Fault::kInvalid, "{} is outside {}, and so is not looked for on the job's machines",
       quote(path), quote(folders_[0]));
}

std::string Census::own_path(const std::string& path) const {
  const auto [up, names] = locate(path);
  return below(own_folders_[up], names);
}

std::string Census::normal(const std::string& path) const {
  const auto [up, names] = locate(path);
  return below(folders_[up], names);
}

const Census::Answer* Census::known(Question question, const std::string& path) const {
  const MutexLock lock(mutex_);
  const auto found = answers_.find(static_cast<char>(question) + path);
  return found == answers_.end() ? nullptr : &found->second;
}

const Census::Answer& Census::ask(Question question, const std::string& path) {
  const std::string name = normal(path);
  if (known(question, name) == nullptr) peers_.convene(static_cast<char>(question) + name);
  const Answer& answer = *known(question, name);
  if (answer.problem) throw Error(*answer.problem);
  if (!answer.conflict) return answer;
  const MutexLock lock(mutex_);
  if (!conflict_) conflict_ = answer.conflict;
  throw Error(*answer.conflict);
}

std::optional<FileStatus> Census::status(const std::string& path) {
  const std::string name = normal(path);
  const Answer* siblings = locate(name).second.empty() ? nullptr : known(kList, parent_of(name));
  if (siblings != nullptr && !siblings->problem && !siblings->names.contains(file_name_of(name)))
    return std::nullopt;
  const std::vector<Version>& versions = ask(kStatus, name).versions;
  return versions.empty() ? std::nullopt : std::optional(versions[0].status);
}

std::vector<std::string> Census::list(const std::string& path) {
  if (!status(path).value_or(FileStatus()).is_folder) return {};
  const std::set<std::string>& names = ask(kList, path).names;
  return {names.begin(), names.end()};
}

std::string Census::canonical(const std::string& path) { return ask(kResolve, path).real_path; }

Census::Holders Census::holders(const std::string& path) {
  const auto found = status(path);
  if (!found || found->is_dangling) fail(Fault::kNotFound, "{} does not exist", quote(path));
  if (found->is_folder || found->is_special)
    fail(Fault::kInvalid, "{} is not a regular file", quote(path));
  ask(kResolve, parent_of(normal(path)));
  const std::vector<Version>& versions = ask(kStatus, path).versions;
  const Version& chosen = versions.size() == 1 ? versions[0] : ask(kCompare, path).versions[0];
  return {chosen.status.size, chosen.ranks};
}

std::optional<Error> Census::conflict() const {
  const MutexLock lock(mutex_);
  return conflict_;
}

std::string Census::machines() const {
  std::vector<int> ranks(static_cast<size_t>(group_.size()));
  std::iota(ranks.begin(), ranks.end(), 0);
  return machines(ranks);
}

std::string Census::machines(const std::vector<int>& ranks) const {
  constexpr int kMostShown = 8;
  std::string text;
  int count = 0;
  for (const Collapsed& machine : machines_) {
    std::vector<int> there;
    std::ranges::set_intersection(machine.ranks, ranks, std::back_inserter(there));
    if (there.empty() || ++count > kMostShown) continue;
    text +=
        fmt::format("{}{} ({})", count > 1 ? ", " : "", quote(machine.bytes), format_ranks(there));
  }
  return count > kMostShown ? fmt::format("{} and {} more", text, count - kMostShown) : text;
}

std::string Census::describe(const std::map<std::string, std::vector<int>>& groups) const {
  constexpr size_t kMostShown = 4;
  std::map<int, std::string> lines;
  for (const auto& [what, ranks] : groups)
    lines[ranks[0]] = fmt::format("{} on {}", what, machines(ranks));
  std::string text;
  size_t count = 0;
  for (const auto& [first, line] : lines) {
    if (++count <= kMostShown) text += (count > 1 ? "; " : "") + line;
  }
  return count > kMostShown ? fmt::format("{}; and {} more", text, count - kMostShown) : text;
}

void Census::answer(std::string_view request) {
  const auto question = static_cast<Question>(request.at(0));
  const std::string path(request.substr(1));
  if (known(question, path) != nullptr) return;
  Answers found;
  Answer& answer = found[std::string(request)];
  if (question == kStatus) examine(path, answer);
  if (question == kList) enumerate(path, answer, found);
  if (question == kResolve) resolve(path, answer);
  if (question == kCompare) compare(path, answer);
  const MutexLock lock(mutex_);
  answers_.merge(found);
}

void Census::gather(Answer& answer, const std::function<void(WireWriter&)>& tell,
                    const Hear& hear) {
  WireWriter out;
  put_outcome(out, tell);
  for (const Collapsed& sent : gather_distinct(group_, out.take(), phase_)) {
    WireReader in(sent.bytes);
    take_outcome(in, sent.ranks, answer, hear);
  }
}

void Census::take_outcome(WireReader& in, const std::vector<int>& ranks, Answer& answer,
                          const Hear& hear) const {
  const int fault = in.get<int>();
  const std::string_view text = in.get_text();
  if (WireReader told(text); fault == 0) return hear(told, ranks);
  if (answer.problem) return;
  answer.problem =
      Error(static_cast<Fault>(fault - 1), fmt::format("on {}: {}", machines(ranks), text));
}

void Census::tell_status(WireWriter& out, const std::string& own) const {
  const auto found = store_->status(own);
  if (!found) return;
  for (const bool flag : {found->is_folder, found->is_special, found->is_dangling})
    out.put(flag ? 1 : 0);
  out.put(found->is_folder ? 0 : found->size);
  // Where storage has no stamps, no two ranks are known to see the same file.
  const uint64_t stamp = found->stamp != 0 ? found->stamp : static_cast<uint64_t>(group_.rank());
  out.put(static_cast<int64_t>(mix(mix(checksum(disk_), found->inode), stamp)));
}

void Census::hear_status(const std::string& path, WireReader& in, const std::vector<int>& ranks,
                         Answer& answer) const {
  if (in.done()) return;
  Version heard{.ranks = ranks};
  for (bool* flag : {&heard.status.is_folder, &heard.status.is_special, &heard.status.is_dangling})
    *flag = in.get<bool>();
  heard.status.size = in.get();
  heard.identity = mix(in.get<uint64_t>(), static_cast<uint64_t>(heard.status.size));
  std::vector<Version>& versions = answer.versions;
  // A link to nothing stands for a file that this machine lacks.
  if (!versions.empty() && versions[0].status.is_dangling) versions.clear();
  if (!versions.empty() && heard.status.is_dangling) return;
  if (!versions.empty() && versions[0].status.is_folder != heard.status.is_folder) {
    const auto kind = [](const Version& one) { return one.status.is_folder ? "folder" : "file"; };
    answer.conflict =
        Error(Fault::kDamaged,
              fmt::format("{} is a {} on {}, but a {} on {}", quote(path), kind(versions[0]),
                          machines(versions[0].ranks), kind(heard), machines(ranks)));
  }
  const auto same = std::ranges::find(versions, heard.identity, &Version::identity);
  same == versions.end() ? versions.push_back(std::move(heard)) : add_ranks(same->ranks, ranks);
}

void Census::examine(const std::string& path, Answer& answer) {
  gather(
      answer, [&](WireWriter& out) { tell_status(out, own_path(path)); },
      [&](WireReader& in, const auto& ranks) { hear_status(path, in, ranks, answer); });
}

// A name that cannot be examined fails only those who ask for it.
void Census::enumerate(const std::string& folder, Answer& answer, Answers& statuses) {
  const auto tell = [&](WireWriter& out) {
    const std::string own = own_path(folder);
    std::vector<std::string> names = store_->list(own);
    std::ranges::sort(names);
    for (const std::string& name : names) {
      out.put_text(name);
      put_outcome(out, [&](WireWriter& told) { tell_status(told, join_path(own, name)); });
    }
  };
  gather(answer, tell, [&](WireReader& in, const std::vector<int>& ranks) {
    while (!in.done()) {
      const std::string path = join_path(folder, *answer.names.emplace(in.get_text()).first);
      Answer& status = statuses[static_cast<char>(kStatus) + path];
      take_outcome(in, ranks, status,
                   [&](WireReader& told, const auto&) { hear_status(path, told, ranks, status); });
    }
  });
  // The machines that have failed may have any of these names too.
  if (!answer.problem) return;
  std::erase_if(statuses, [&](const auto& one) { return &one.second != &answer; });
}

// Two steps have files of the same names, so where each machine has only its own, nothing but the
// folders' names shows that they are of different steps.
void Census::resolve(const std::string& path, Answer& answer) {
  std::map<std::string, std::vector<int>> by_step;
  bool exists = false;
  const auto tell = [&](WireWriter& out) {
    out.put_text(store_->canonical(own_path(path)));
    out.put(store_->status(own_path(path)) ? 1 : 0);
  };
  gather(answer, tell, [&](WireReader& in, const std::vector<int>& ranks) {
    const std::string real(in.get_text());
    const bool is_there = in.get<bool>();
    if (answer.real_path.empty() || (is_there && !exists)) answer.real_path = real;
    exists = exists || is_there;
    auto step = step_in_name(file_name_of(real));
    if (!step) step = step_in_name(file_name_of(parent_of(real)));
    if (step) add_ranks(by_step[fmt::format("step {}", *step)], ranks);
  });
  if (by_step.size() < 2) return;
  answer.conflict = Error(
      Fault::kDamaged,
      fmt::format("by their names, the machines' folders for {} are of different steps: {}. Give "
                  "every rank the folder of the same step",
                  quote(path), describe(by_step)));
}

// The ranks that see a version each digest a share of it.
std::vector<uint64_t> Census::digests(const std::string& path, Answer& answer) {
  constexpr int64_t kStripe = 8 * kMiB;
  constexpr int64_t kBetweenMeetings = 32 * kStripe;  // So that no rank runs into the timeout.
  const std::vector<Version>& versions = answer.versions;
  const int64_t size = versions[0].status.size;
  const size_t own = own_version(versions);
  std::vector<uint64_t> all(versions.size());
  std::vector<std::byte> buffer;
  for (int64_t begin = 0; begin < size && !answer.problem; begin += kBetweenMeetings) {
    const auto tell = [&](WireWriter& out) {
      if (own == versions.size()) return;
      const std::vector<int>& team = versions[own].ranks;
      const auto file = store_->open(own_path(path));
      uint64_t digest = 0;
      for (int64_t at = begin; at < std::min(size, begin + kBetweenMeetings); at += kMiB) {
        if (team[static_cast<size_t>(at / kStripe) % team.size()] != group_.rank()) continue;
        buffer.resize(static_cast<size_t>(std::min(kMiB, size - at)));
        file->read(at, buffer);
        digest += mix(checksum(buffer), static_cast<uint64_t>(at));
      }
      out.put(static_cast<int64_t>(own));
      out.put(static_cast<int64_t>(digest));
    };
    gather(answer, tell, [&](WireReader& in, const std::vector<int>& ranks) {
      if (in.done()) return;
      uint64_t& digest = all.at(in.get<size_t>());
      digest += in.get<uint64_t>() * ranks.size();
    });
  }
  return all;
}

size_t Census::own_version(const std::vector<Version>& versions) const {
  const auto own = std::ranges::find_if(versions, [&](const Version& version) {
    return std::ranges::binary_search(version.ranks, group_.rank());
  });
  return static_cast<size_t>(own - versions.begin());
}

// Leaves one version in the answer, unless there is a problem or a conflict.
void Census::compare(const std::string& path, Answer& answer) {
  std::vector<Version>& versions = answer.versions = known(kStatus, path)->versions;
  const bool has_one_size = std::ranges::all_of(
      versions, [&](const Version& one) { return one.status.size == versions[0].status.size; });
  std::vector<uint64_t> contents(versions.size());
  if (has_one_size) contents = digests(path, answer);
  if (answer.problem) return;
  if (has_one_size && std::ranges::count(contents, contents[0]) == std::ssize(contents)) {
    for (const Version& other : std::span(versions).subspan(1))
      add_ranks(versions[0].ranks, other.ranks);
    return versions.resize(1);
  }

  const size_t own = own_version(versions);
  std::vector<std::optional<uint64_t>> marks(versions.size());
  const auto tell = [&](WireWriter& out) {
    if (own == versions.size() || versions[own].ranks[0] != group_.rank()) return;
    std::optional<uint64_t> mark;
    passes([&] { mark = mark_(own_path(path)); });
    if (mark) out.put_list(std::array{static_cast<int64_t>(own), static_cast<int64_t>(*mark)});
  };
  gather(answer, tell, [&](WireReader& in, const auto&) {
    if (in.done()) return;
    const auto told = in.get_list<std::vector<uint64_t>>();
    marks.at(told.at(0)) = told.at(1);
  });
  if (marks[0] && std::ranges::count(marks, marks[0]) == std::ssize(marks))
    return versions.resize(1);

  std::map<std::string, std::vector<int>> by_content;
  for (size_t i = 0; i < versions.size(); ++i) {
    std::string content = count_of(versions[i].status.size, "byte");
    if (has_one_size) content += fmt::format(" with the digest {:016x}", contents[i]);
    add_ranks(by_content[content], versions[i].ranks);
  }
  answer.conflict =
      Error(Fault::kDamaged,
            fmt::format("the machines' copies of {} differ: {}. One is damaged or from another "
                        "save, and so may be that machine's other files",
                        quote(path), describe(by_content)));
}

}  // namespace shardkeep
