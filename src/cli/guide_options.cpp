// The options by which a command is given a guide.
#include "base/text.h"
#include "cli/commands.h"
#include "open/apply_guide.h"

namespace shardkeep::cli {

GuideOptions guide_options_of(const GuideArguments& arguments,
                              GuideOptions::TargetNaming target_naming) {
  GuideOptions guide_options{{}, arguments.config, {}, {}, arguments.reverse, target_naming};
  if (!arguments.guide.empty()) guide_options.guide = read_guide(*posix_store(), arguments.guide);
  for (const std::string& name : arguments.allowed) guide_options.allowed.insert(parse_risk(name));
  for (const std::string& setting : arguments.settings) {
    const size_t sign = setting.find('=');
    const auto no_names = [](const std::string&) { return Evaluated(); };
    std::optional<int64_t> value;
    if (sign != std::string::npos && sign > 0)
      ignore_errors([&] { value = evaluate(setting.substr(sign + 1), no_names).value; });
    if (!value)
      fail(Fault::kInvalid, "--set takes NAME=NUMBER, as in vocab_size=50257, not {}",
           quote(setting));
    guide_options.settings[setting.substr(0, sign)] = *value;
  }
  return guide_options;
}

}  // namespace shardkeep::cli
