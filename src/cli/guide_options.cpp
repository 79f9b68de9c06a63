// The options by which a command is given a guide.
#include "base/text.h"
#include "cli/commands.h"
#include "formats/guidance.h"

namespace shardkeep::cli {

Guidance guidance_of(const GuideArguments& arguments, Guidance::Aim aim) {
  Guidance guidance{{}, arguments.config, {}, {}, arguments.reverse, aim};
  if (!arguments.guide.empty()) guidance.guide = read_guide(*posix_store(), arguments.guide);
  for (const std::string& name : arguments.allowed) guidance.allowed.insert(parse_risk(name));
  for (const std::string& setting : arguments.settings) {
    const size_t sign = setting.find('=');
    const auto no_names = [](const std::string&) { return Evaluated(); };
    std::optional<int64_t> value;
    if (sign != std::string::npos && sign > 0)
      quietly([&] { value = evaluate(setting.substr(sign + 1), no_names).value; });
    if (!value)
      fail(Fault::kInvalid, "--set takes NAME=NUMBER, as in vocab_size=50257, not {}",
           quote(setting));
    guidance.settings[setting.substr(0, sign)] = *value;
  }
  return guidance;
}

}  // namespace shardkeep::cli
