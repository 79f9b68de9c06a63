#include "formats/paddle/outline.h"

#include <set>

#include "base/json.h"
#include "engine/derived.h"
#include "engine/read.h"
#include "formats/common/optimizer_names.h"
#include "formats/hf/companions.h"
#include "formats/hf/config.h"
#include "formats/hf/spelling.h"
#include "formats/paddle/pickler.h"
#include "formats/paddle/record.h"
#include "formats/paddle/tensors.h"
#include "formats/tree/nesting.h"
#include "formats/tree/optimizer.h"
#include "guide/finder.h"
#include "tensor/items.h"
#include "tensor/views.h"

namespace shardkeep::paddle {
namespace {

using tree::Node;

// The trainer refuses a state with any other key.
constexpr std::array kTrainerKeys = {"epoch",       "global_step",      "consumed_samples",
                                     "max_steps",   "num_train_epochs", "total_flos",
                                     "log_history", "best_metric",      "best_model_checkpoint"};

class Outliner {
 public:
  explicit Outliner(const Conversion& conversion)
      : conversion_(conversion), root_(tree::nest(conversion, tree::Powers::kKeep).root) {
    outline_.sources = std::make_shared<Sources>(conversion.source->sources);
  }

  Outline run() && {
    add_weights();
    if (auto state = root_.take("optimizer")) add_optimizer(std::move(*state));
    add_config();
    add_scheduler();
    add_trainer_state();
    drop_trainers_record();
    if (const auto names = root_.take(kStaticNamesKey))
      outline_.static_names = StaticNames::parse(tree::to_json(*names));
    if (const Node* scaler = root_.find("scaler");
        scaler != nullptr && scaler->find("incr_count") != nullptr)
      outline_.companions.push_back(
          pickle_file(kScalerFile, root_.take("scaler").value_or(Node()), outline_.sources));
    for (const tree::Member& member : root_.members)
      left_out_.push_back(escape_key(member.key.text));
    if (!left_out_.empty())
      Conversion::refuse_names("Paddle's files have no place for " + quote_some(left_out_),
                               left_out_);
    return std::move(outline_);
  }

 private:
  void add_weights() {
    const Node working = root_.take("working").value_or(Node());
    const Tensors own(conversion_.dtype ? Node() : working);
    for (const auto& [key, node] : root_.take("model").value_or(Node()).members) {
      if (node.form != Node::kTensor) {
        left_out_.push_back(name_below("model", escape_key(key.text)));
        continue;
      }
      const DType dtype = conversion_.weight_dtype_of(*node.item.spec);
      if (key.text.find('/') != std::string::npos || !has_type(dtype)) {
        fail(Fault::kInvalid,
             "{} ({}) is not a weight that Paddle's files can hold; choose with --only, or "
             "use --rename or --dtype",
             quote(node.text), name_of(dtype));
      }
      const Item* item = own.find(key.text);
      model_.add(key.text, node.item);
      names_[identity_of(node.item)].push_back(key.text);
      outline_.weights.push_back({key.text, "", item != nullptr ? *item : node.item, dtype});
    }
    if (model_.empty()) conversion_.refuse_lack_of_weights();
  }

  [[noreturn]] void refuse(const std::string& why) const {
    fail(Fault::kInvalid,
         "{} cannot be written for Paddle, as {}. For the weights alone, pass --only model",
         quote(conversion_.source->path), why);
  }

  void add_optimizer(Node state) {
    if (!tree::Optimizer::is_one(state))
      refuse("its 'optimizer' is not an optimizer's complete state, by the names of its weights");
    const tree::Optimizer optimizer = tree::Optimizer::from_state_dict(std::move(state));
    std::set<std::string> trained;
    for (const tree::Optimizer::Group& group : optimizer.groups) {
      for (const auto& [key, opt_states] : group.parameters) {
        if (!key.is_text)
          refuse("its optimizer does not say which parameters its state belongs to");
        const Item* weight = model_.find(key.text);
        if (weight == nullptr)
          refuse(fmt::format("its model lacks {}, which its optimizer has", quote(key.text)));
        // Paddle's loaders look for the optimizer state of a tied weight under any of its names.
        for (const std::string& name : names_[identity_of(*weight)]) {
          if (!opt_states.members.empty() && trained.insert(name).second)
            add_opt_states(name, *weight->spec, opt_states, group.settings);
        }
      }
    }
    const auto is_mixed = [&](const Outline::Tensor& t) {
      return is_half(t.dtype) && trained.contains(t.parameter);
    };
    if (std::ranges::none_of(outline_.weights, is_mixed)) return;
    for (const auto& [name, item] : model_.all()) {
      if (trained.contains(name)) outline_.masters.push_back({name, "", item, DType::kFloat32});
    }
  }

  void add_opt_states(const std::string& name, const Spec& weight, const Node& opt_states,
                      const Node& settings) {
    const DType dtype =
        conversion_.weight_dtype_of(weight) == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
    const auto add = [&](std::string_view opt_state, const Item& item) {
      const bool is_number =
          item.spec->shape.empty() && (is_power_state(opt_state) || !weight.shape.empty());
      outline_.opt_states.push_back({name, fmt::format("{}_0", accumulator_name(opt_state)),
                                     is_number ? reshaped(item, {1}) : item,
                                     is_float(item.spec->dtype) ? dtype : item.spec->dtype});
    };
    for (const auto& [key, opt_state] : opt_states.members) {
      if (opt_state.form == Node::kTensor && key.text != kStepState) add(key.text, opt_state.item);
    }
    if (opt_states.find("exp_avg_sq") == nullptr || opt_states.find(kFirstPowerState) != nullptr)
      return;
    const Node* step = opt_states.find(kStepState);
    const Node* betas = settings.find("betas");
    if (step == nullptr || betas == nullptr || betas->members.size() != 2)
      refuse(fmt::format("it lacks the step or the betas of {}, which give Adam's powers",
                         quote(name)));
    for (const size_t i : {0U, 1U}) {
      add(i == 0 ? kFirstPowerState : kSecondPowerState,
          power_item(number_of(betas->members[i].node), number_of(*step), dtype));
    }
  }

  double number_of(const Node& node) const {
    double number = -1;
    if (node.form == Node::kTensor && volume(node.item.spec->shape) == 1) {
      const DType dtype = is_float(node.item.spec->dtype) ? DType::kFloat64 : node.item.spec->dtype;
      int64_t bits = 0;
      read_region(
          *outline_.sources, node.text, node.item, Region::of(Box::whole(node.item.spec->shape)),
          size_of(dtype) <= 8 ? dtype : DType::kFloat64, reinterpret_cast<std::byte*>(&bits));
      number = is_float(dtype) ? std::bit_cast<double>(bits) : static_cast<double>(bits);
    } else if (node.form == Node::kValue) {
      ignore_errors(
          [&] { number = interpreting("", [&] { return parse_json(node.text).get<double>(); }); });
    }
    constexpr double kMostSteps = 1e12;
    if (!(number >= 0 && number < kMostSteps))
      refuse("a step or a beta of its optimizer is no plain number");
    return number;
  }

  Item power_item(double beta, double steps, DType dtype) {
    Item& item = powers_[{beta, steps, dtype}];
    if (item.spec) return item;
    const double power = beta_power(beta, std::llround(steps), dtype == DType::kFloat64);
    return item = Deriver(*outline_.sources)
                      .constant(tensor_spec(DType::kFloat64, {}),
                                {reinterpret_cast<const char*>(&power), sizeof power});
  }

  void add_config() {
    hf::Config config(*conversion_.store, *conversion_.source, conversion_.config);
    hf::spell_for_paddle(config, conversion_);
    const auto widest = std::ranges::max_element(outline_.weights, {}, &Outline::Tensor::bytes);
    for (auto& [name, text] :
         config.files(is_float(widest->dtype) ? std::optional(widest->dtype) : std::nullopt))
      outline_.companions.push_back(text_file(name, std::move(text)));
  }

  void add_scheduler() {
    const Node* state = root_.find("scheduler");
    if (state == nullptr || state->find("last_epoch") == nullptr) return;
    Node own = *state;
    if (const Node* rates = state->find("_last_lr"); rates != nullptr && !rates->members.empty()) {
      own = {};  // PyTorch's.
      own.add({"last_epoch"}, *state->find("last_epoch"));
      own.add({"last_lr"}, rates->members[0].node);
    }
    outline_.companions.push_back(pickle_file(kSchedulerFile, own, outline_.sources));
    root_.take("scheduler");
  }

  void add_trainer_state() {
    Node state = root_.take("trainer_state").value_or(Node());
    std::erase_if(state.members, [](const tree::Member& member) {
      return std::ranges::count(kTrainerKeys, member.key.text) == 0 || member.node.has_tensors();
    });
    const auto step = conversion_.source->step;
    if (step && !outline_.opt_states.empty() && state.find("global_step") == nullptr)
      state.add({"global_step"}, Node::value(std::to_string(*step)));
    if (!state.members.empty())
      outline_.companions.push_back(text_file(hf::kTrainerState, hf::trainer_state_text(state)));
  }

  // What Checkpointing keeps for PaddleNLP's trainers. On their own they go by the step.
  void drop_trainers_record() {
    const Node* record = root_.find("trainer");
    if (root_.find("degrees") == nullptr &&
        (record == nullptr || record->find("patience") == nullptr))
      return;
    for (const char* key : {"best_metric", "data", "degrees", "intent", "trainer", "unlogged"})
      root_.take(key);
    // A resume without the random state draws other numbers, so the user must leave it out.
    if (outline_.opt_states.empty()) root_.take("rng");
  }

  const Conversion& conversion_;
  Node root_;
  Outline outline_;
  Tensors model_;
  std::map<Identity, std::vector<std::string>> names_;
  std::map<std::tuple<double, double, DType>, Item> powers_;
  std::vector<std::string> left_out_;
};

}  // namespace

Outline outline_of(const Conversion& conversion) { return Outliner(conversion).run(); }

void publish(FolderOutput& folder_output, const Outline& outline, const std::vector<Output>& files,
             const FolderOutput::Picker& is_old) {
  folder_output.add(outline.companions);
  for (const Output& file : files) folder_output.add(file);
  folder_output.publish([&](const std::string& name) { return name == files.back().name; },
                        [&](const std::string& name) {
                          return is_old(name) || name == kSchedulerFile || name == kScalerFile ||
                                 name == hf::kTrainerState;
                        });
}

}  // namespace shardkeep::paddle
