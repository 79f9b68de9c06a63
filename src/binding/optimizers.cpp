// Binds the names of optimizer state, and Adam's ways to count steps.
#include "binding/binding.h"
#include "formats/common/optimizer_names.h"

namespace shardkeep::binding {

void bind_optimizers(nb::module_& module) {
  module.def("optimizer_state_name", optimizer_state_name);
  module.def("beta_power", beta_power, arg("beta"), arg("steps"), arg("wide") = false);
  module.def(
      "steps_of_powers",
      [](const std::vector<std::pair<double, double>>& pairs, std::optional<int64_t> recorded) {
        std::vector<Power> powers;
        powers.reserve(pairs.size());
        for (const auto& [value, beta] : pairs) powers.push_back({value, beta});
        return steps_of_powers(powers, recorded);
      },
      arg("powers"), arg("recorded").none());
}

}  // namespace shardkeep::binding
