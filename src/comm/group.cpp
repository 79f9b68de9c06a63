#include "comm/group.h"

#include "base/error.h"

namespace shardkeep {
namespace {

class LoneGroup : public Group {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  void sum(std::span<uint64_t> /*words*/, const std::string& /*phase*/) override {}
};

[[noreturn]] void fail_unlinked(const std::string& phase) {
  fail(Fault::kInvalid,
       "{} has to send data from rank to rank, as node_local= and replicas= do. That needs a "
       "process group that can do so: one of torch.distributed, or one of Paddle with pyzmq 26.4 "
       "or later on every machine (pip install 'pyzmq>=26.4')",
       phase);
}

}  // namespace

void Group::exchange(std::span<const PeerBuffer> /*sent*/, std::span<const PeerBuffer> /*received*/,
                     const std::string& phase) {
  fail_unlinked(phase);
}

std::shared_ptr<Group> Group::twin(const std::string& phase) { fail_unlinked(phase); }

void require_links(const Group& group, const std::string& phase) {
  if (!group.has_links()) fail_unlinked(phase);
}

std::shared_ptr<Group> lone_group() { return std::make_shared<LoneGroup>(); }

}  // namespace shardkeep
