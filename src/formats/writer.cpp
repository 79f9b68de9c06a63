#include "formats/writer.h"

#include "base/text.h"
#include "engine/audit.h"

namespace shardkeep {

void Conversion::check_source() const {
  if (source->sources.audit) source->sources.audit->complete(source->sources, engine);
}

void Conversion::refuse_lack_of_weights(std::span<const std::string> others) const {
  fail(Fault::kInvalid,
       "{} has no tensor under 'model'. Say which are the weights, as with --rename ema=model{}",
       quote(source->path), others.empty() ? "" : "; it has " + quote_some(others));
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
