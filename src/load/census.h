// What the machines of a job have under a path of their own: which files, and whether the copies of
// a file are alike. All ranks find each answer together, when one of them first needs it.
#pragma once

#include <map>
#include <set>

#include "base/wire.h"
#include "comm/peer_reader.h"

namespace shardkeep {

// All ranks spell paths as the first rank that has the checkpoint does. Thread-safe.
class Census {
 public:
  // For a file whose copies differ: a digest that is equal if they are from one save all the same.
  using Mark = std::function<std::optional<uint64_t>(const std::string& own_path)>;

  // The ranks that have the same bytes under a name.
  struct Holders {
    int64_t size = 0;
    std::vector<int> ranks;
  };

  // Collective. `group` must outlive its use.
  Census(std::shared_ptr<Store> store, const std::string& own, Mark mark, Group& group,
         const Phase& phase);

  // For all collectives, from now until no rank reads any more.
  PeerReader& peers() { return peers_; }
  // The path that this rank has given.
  const std::string& path() const { return path_; }
  // Where this machine would have it. Fails unless it is in the folder, or right beside it.
  std::string own_path(const std::string& path) const;

  // Each fails if any machine's storage gives no answer.
  std::optional<FileStatus> status(const std::string& path);
  std::vector<std::string> list(const std::string& path);
  std::string canonical(const std::string& path);
  // Fails if no machine has the file, or if machines have it from different saves.
  Holders holders(const std::string& path);

  // The first time that this rank was refused a file for the latter reason.
  std::optional<Error> conflict() const;
  // "'node-1:/run' (ranks 0-7), 'node-2:/run' (ranks 8-15)".
  std::string machines() const;

 private:
  enum Question : char { kStatus = 's', kList = 'l', kResolve = 'r', kCompare = 'c' };
  // One file, and the ranks that see it.
  struct Version {
    FileStatus status;
    uint64_t identity = 0;
    std::vector<int> ranks;
  };
  struct Answer {
    std::vector<Version> versions;  // Of a status or a comparison, by their first ranks.
    std::set<std::string> names;    // Of a listing.
    std::string real_path;          // Of the first machine that has the path.
    std::optional<Error> problem;
    std::optional<Error> conflict;
  };
  using Answers = std::map<std::string, Answer>;
  using Hear = std::function<void(WireReader& told, const std::vector<int>& by_ranks)>;

  // How many folders above the checkpoint's the path starts, and the names from there on.
  std::pair<size_t, std::string> locate(const std::string& path) const;
  std::string normal(const std::string& path) const;
  const Answer* known(Question question, const std::string& path) const;
  const Answer& ask(Question question, const std::string& path);

  // These are collective, and run within a round.
  void answer(std::string_view request);
  void gather(Answer& answer, const std::function<void(WireWriter&)>& tell, const Hear& hear);
  void examine(const std::string& path, Answer& answer);
  void enumerate(const std::string& folder, Answer& answer, Answers& statuses);
  void resolve(const std::string& path, Answer& answer);
  void compare(const std::string& path, Answer& answer);
  std::vector<uint64_t> digests(const std::string& path, Answer& answer);

  // Passes what `ranks` have told to `hear`, or else takes their error as the answer's problem.
  void take_outcome(WireReader& in, const std::vector<int>& ranks, Answer& answer,
                    const Hear& hear) const;
  void tell_status(WireWriter& out, const std::string& own) const;
  void hear_status(const std::string& path, WireReader& in, const std::vector<int>& ranks,
                   Answer& answer) const;
  // The number of the version that this rank sees; past the end if it sees none.
  size_t own_version(const std::vector<Version>& versions) const;
  std::string machines(const std::vector<int>& ranks) const;
  // What groups of ranks have, in the order of their first ranks.
  std::string describe(const std::map<std::string, std::vector<int>>& groups) const;

  std::shared_ptr<Store> store_;
  Mark mark_;
  Group& group_;
  Phase phase_;
  PeerReader peers_;
  std::string path_;
  std::string disk_;                 // Equal for the ranks whose inodes can be compared.
  std::vector<Collapsed> machines_;  // Each host with its path.
  // The checkpoint's folder and those above it, as all ranks spell them and on this machine.
  std::vector<std::string> folders_, own_folders_;

  mutable Mutex mutex_;
  // By question and path. All ranks have the same, and none is ever changed or removed.
  Answers answers_ SK_GUARDED_BY(mutex_);
  std::optional<Error> conflict_ SK_GUARDED_BY(mutex_);
};

}  // namespace shardkeep
