#include "load/live_model.h"

#include "base/wire.h"
#include "open/megatron_names.h"
#include "open/megatron_settings.h"

namespace shardkeep {

bool ModelAdapter::consider(const std::optional<LiveModel>& model) {
  if (model && has_megatron_names(opened_))
    check_same_meaning(opened_, sizes_in(model->record, "the model"));
  if (!model || !store_ || has_change_) return has_change_;
  translated_ = with_megatron_names(store_, opened_, model->record);
  trained_ = model->trained;
  has_change_ = translated_ || opened_.open_in_order;
  return has_change_;
}

Checkpoint ModelAdapter::adapted(Group& group, const Selection& selection, const Phase& phase) {
  run_collectively(group, phase, [&] {
    if (has_change_) return;
    fail(Fault::kInvalid, "other ranks load {} into a Megatron model, and this one has none",
         quote(opened_.path));
  });
  if (translated_) return std::move(*translated_);
  WireWriter own;
  for (const std::string& name : trained_) own.put_text(name);
  std::vector<std::string> trained;
  for (const Collapsed& sent : gather_distinct(group, own.take(), phase)) {
    for (WireReader in(sent.bytes); !in.done();) trained.emplace_back(in.get_text());
  }
  Checkpoint reopened;
  run_collectively(group, phase,
                   [&] { reopened = select(opened_.open_in_order(trained), selection); });
  return reopened;
}

}  // namespace shardkeep
