#include "export/conversion.h"

#include "base/text.h"
#include "catalog/refusals.h"

namespace shardkeep {

void Conversion::refuse_lack_of_weights(std::span<const std::string> others) const {
  const bool are_bare = !others.empty() && others[0].find('.') != std::string::npos;
  fail(Fault::kInvalid,
       "{} has no tensor under 'model'. Say which are the weights, as with --rename {}{}",
       quote(source->path), are_bare ? "'*=model/*'" : "ema=model",
       others.empty() ? "" : "; it has " + quote_some(others));
}

void Conversion::require_allowed(Risk risk, const std::string& text) const {
  if (!source->allowed.contains(risk))
    fail(Fault::kInvalid, "{}. {}", text, how_to_allow(risk, Caller::kProgram));
  log(Level::kWarning, text);
}

void Conversion::refuse_names(const std::string& text, std::span<const std::string> names) {
  fail(Fault::kInvalid, "{}. To go on without that, pass {}", text,
       how_to_leave_out(names, Caller::kProgram));
}

void Conversion::warn_of_buffers(std::span<const Entry> entries) const {
  std::vector<std::string> buffers;
  for (const Entry& entry : entries) {
    if (entry.spec().scope == Scope::kBuffer && entry.spec().kind == Kind::kTensor &&
        !entry.is_chosen) {
      buffers.push_back(entry.name);
    }
  }
  if (buffers.empty()) return;
  log(Level::kWarning, "these buffers differ among ranks, and the output has the lowest rank's: " +
                           quote_some(buffers));
}

}  // namespace shardkeep
