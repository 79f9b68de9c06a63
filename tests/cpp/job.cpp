#include "job.h"

#include <filesystem>

#include "agent/agent.h"
#include "open/formats.h"
#include "tools/verify.h"

namespace shardkeep::testing {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kRows = 12;  // Which 1 to 4 ranks divide.
constexpr int32_t kFrozenValue = 7;

CheckpointerOptions options_for(const Settings& settings, std::string& warnings) {
  CheckpointerOptions options{kRun, {settings.retention, Seconds(settings.timeout)}};
  options.slots = settings.slots;
  options.node_local = settings.node_local;
  options.replicas = settings.replicas;
  options.fresh.all = true;  // Its values are made up, so it need not restore them.
  options.log = [&warnings](Level level, const std::string& message) {
    if (level == Level::kWarning) warnings += message + "\n";
  };
  if (Machine* const machine = settings.machine) {
    options.shared_memory = machine->shared_memory();
    options.start_agent = [machine](const std::string&, const std::string&) {
      machine->start_agent();
    };
  }
  return options;
}

}  // namespace

std::string folder_of(int64_t step) { return join_path(kRun, native::step_folder_name(step)); }

void Machine::start_agent() {
  const std::scoped_lock lock(mutex_);
  Agent& agent = agents_.emplace_back();
  const auto ready = std::make_shared<std::atomic<bool>>();
  agent.result = std::async(std::launch::async, [this, &agent, ready] {
    const AgentOptions options{kRun, shared_memory(), false, [&] { *ready = true; }, ignore_log};
    bool result = true;
    ignore_errors([&] { result = run_agent(store_, options, agent.stop); });
    *ready = true;
    return result;
  });
  eventually([&] { return ready->load(); });
}

bool Machine::stop_agents() {
  std::list<Agent> agents;
  {
    const std::scoped_lock lock(mutex_);
    agents.swap(agents_);
  }
  for (Agent& agent : agents) agent.stop = true;
  if (auto folder = SharedFolder::open(Node::path_for(shared_memory(), kRun))) {
    Node(std::move(folder)).connect();  // Wakes it.
  }
  bool all = true;
  for (Agent& agent : agents) all = agent.result.get() && all;
  return all;
}

void Machine::come_to_rest() {
  stop_agents();
  EXPECT_TRUE(eventually([&] { return store_.use_count() <= 2; }));
}

Slots Machine::slots() const {
  auto folder = SharedFolder::open(Node::path_for(shared_memory(), kRun));
  return folder ? Node(std::move(folder)).slots() : Slots();
}

bool Machine::is_empty() const { return fs::is_empty(shared_memory()); }

SlotView Machine::slot_of(int rank, int64_t step) const {
  for (const SlotView& view : look_at(slots(), Replicas::kYes)) {
    if (view.header.rank == rank && view.header.target.step == step) return view;
  }
  fail(Fault::kNotFound, "rank {} has no slot with step {}", rank, step);
}

void flip_bit(const SlotView& view) {
  view.slot->memory().data()[SlotMap(view.header).files[0] + view.header.files[0].size - 1] ^=
      std::byte{4};
}

void tear(const SlotView& view) {
  view.slot->set_copy_state(view.status.serial, CopyState::kComplete, CopyState::kCopying);
}

void Machine::copy_memory_of(const Machine& other) const {
  const std::string to = Node::path_for(shared_memory(), kRun);
  SharedFolder::join(to);
  for (const std::shared_ptr<Slot>& slot : other.slots()) {
    const std::string& name = slot->file()->name();
    std::error_code gone;
    fs::copy_file(join_path(Node::path_for(other.shared_memory(), kRun), name), join_path(to, name),
                  gone);
  }
}

Trainer::Trainer(const std::shared_ptr<Store>& store, const std::shared_ptr<Group>& group,
                 const Settings& settings)
    : state_(group->rank()),
      shard_(
          state_.add("w", {kRows},
                     ByHand{{{{group->rank() * kRows / group->size()}, {kRows / group->size()}}}},
                     {kRows / group->size()}, 0)),
      replica_(state_.add("b", {3}, 0)),
      checkpointer_(store, group, options_for(settings, warnings)) {
  state_.add("frozen", {5}, kFrozenValue);
}

Saved Trainer::save(int64_t step, int32_t value, const SaveOptions& options) {
  std::ranges::fill(shard_, value);
  std::ranges::fill(replica_, value);
  return checkpointer_.save(step, state_.source(), options);
}

int32_t Trainer::restore(std::optional<int64_t> step) {
  std::ranges::fill(shard_, -1);
  std::ranges::fill(replica_, -2);
  const auto result = checkpointer_.restore(state_.receiver(), {true, step});
  source = result ? result->source : "";
  if (!result) return 0;
  EXPECT_THAT(shard_, ::testing::Each(replica_[0]));
  return replica_[0];
}

Steps committed(const std::shared_ptr<Store>& store) {
  Steps values;
  for (const native::StepFolder& step : native::list_steps(*store, kRun)) {
    if (!step.committed) continue;
    const Checkpoint checkpoint = open_checkpoint(store, step.path);
    EXPECT_TRUE(verify(checkpoint, {}).damage.empty()) << step.path;
    OwnedState state(0);
    const auto& w = state.add("w", {kRows}, -1);
    const auto& b = state.add("b", {3}, -2);
    const auto& frozen = state.add("frozen", {5}, -3);
    load(checkpoint, *lone_group(), state.receiver(), {true, {}, ignore_log}, "test");
    EXPECT_THAT(frozen, ::testing::Each(kFrozenValue));
    EXPECT_THAT(w, ::testing::Each(b[0]));
    if (step.counts()) values[step.step] = b[0];
  }
  return values;
}

int32_t restored(const std::shared_ptr<Store>& store, int ranks, const Settings& settings) {
  std::vector<int32_t> values(static_cast<size_t>(ranks), -1);
  run_ranks(ranks, [&](const std::shared_ptr<Group>& group) {
    Trainer trainer(store, group, settings);
    values[static_cast<size_t>(group->rank())] = trainer.restore();
    trainer->close();
  });
  EXPECT_THAT(values, ::testing::Each(values[0]));
  return values[0];
}

void on_first_rank(Group& group, const std::function<void()>& work) {
  run_collectively(group, "test", [] {});
  run_on_root(group, "test", [&] { return work(), ""; });
}

}  // namespace shardkeep::testing
