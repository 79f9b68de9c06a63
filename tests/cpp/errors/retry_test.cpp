// A save that is tried again from memory, after a try that failed.
#include "../job.h"

namespace shardkeep::testing {
namespace {

class Retries : public ::testing::Test {
 protected:
  // Two ranks save step 1 to memory and die. Their rescue meets `hook`, and fails.
  std::vector<SlotView> fail_rescue(double timeout, const FaultStore::Hook& hook) {
    run_ranks(2, [&](const std::shared_ptr<Group>& group) {
      Trainer trainer(store, group, {&machine, {}, timeout});
      trainer.save(1, 1, {kToMemory});
      on_first_rank(*group, [&] { store->set_hook(hook); });
    });
    std::vector<SlotView> views{machine.slot_of(0, 1), machine.slot_of(1, 1)};
    for (const SlotView& view : views)
      EXPECT_TRUE(eventually([&] { return view.slot->status().outcome == Outcome::kFailed; }));
    return views;
  }

  void expect_rescue() {
    machine.come_to_rest();
    machine.start_agent();
    machine.come_to_rest();
    EXPECT_EQ(committed(store), (Steps{{1, 1}}));
  }

  const std::shared_ptr<FaultStore> store = std::make_shared<FaultStore>();
  Machine machine{store};
};

TEST_F(Retries, ACleanUpThatHangsPastTheTimeoutDeletesNothingOfALaterTry) {
  const auto gate = std::make_shared<Gate>();
  const auto views = fail_rescue(2, [gate](std::string_view operation, const std::string& path) {
    if (operation == "write" && path.ends_with(".safetensors") &&
        file_name_of(path).starts_with("rank-00001"))
      fail(Fault::kIo, "cannot write {}", path);
    if (operation == "remove" && path.ends_with(".safetensors") &&
        file_name_of(path).starts_with("rank-00000"))
      gate->pass();
  });
  EXPECT_TRUE(eventually([&] { return gate->was_reached(); }));
  store->set_hook({});
  const auto is_tried_again = [](const SlotView& view) {
    return view.slot->request(view.status.serial, {.awaited = true, .rescue = true});
  };
  if (std::ranges::all_of(views, is_tried_again))
    eventually([&] { return native::has_manifest(*store, folder_of(1)); });
  gate->open();
  expect_rescue();
}

TEST_F(Retries, AWriteThatOutlastsItsAgentDeletesNothingOfTheNextAgent) {
  const auto gate = std::make_shared<Gate>();
  fail_rescue(2, [gate](std::string_view operation, const std::string& path) {
    if (operation == "sync" && path.ends_with(".safetensors")) gate->pass();
  });
  EXPECT_FALSE(machine.stop_agents());
  store->set_hook({});
  machine.start_agent();
  retry_for(Seconds(0.5), [&] { return native::has_manifest(*store, folder_of(1)); });
  gate->open();
  expect_rescue();
}

TEST_F(Retries, FilesThatHaveGoneAreWrittenAgainThoughTheirReceiptIsThere) {
  const auto views = fail_rescue(60, [](std::string_view operation, const std::string& path) {
    if (operation == "rename" && path.ends_with(native::kManifestName))
      fail(Fault::kIo, "cannot rename {}", path);
  });
  store->set_hook({});
  const native::FileName data{native::Role::kData, 0, views[0].attempt()};
  ASSERT_TRUE(store->status(data.in(folder_of(1))));
  store->remove(data.in(folder_of(1)));
  expect_rescue();
}

}  // namespace
}  // namespace shardkeep::testing
