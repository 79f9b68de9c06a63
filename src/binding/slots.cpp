// Binds the table of slots, and Adam's ways to count steps.
#include "binding/binding.h"
#include "formats/common/optimizer_names.h"

namespace shardkeep::binding {

void bind_slots(nb::module_& module) {
  module.def("slot_name", optimizer_state_name);
  module.def("accumulator_name", accumulator_name);
  module.def("beta_power", beta_power, nb::arg("beta"), nb::arg("steps"), nb::arg("wide") = false);
  module.def(
      "steps_of_powers",
      [](const std::vector<std::pair<double, double>>& pairs, std::optional<int64_t> recorded) {
        std::vector<Power> powers;
        powers.reserve(pairs.size());
        for (const auto& [value, beta] : pairs) powers.push_back({value, beta});
        return steps_of_powers(powers, recorded);
      },
      nb::arg("powers"), nb::arg("recorded").none());
}

}  // namespace shardkeep::binding
