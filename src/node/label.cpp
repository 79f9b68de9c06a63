#include "node/label.h"

#include <bit>

#include "base/text.h"

namespace shardkeep {
namespace {

void put_real(WireWriter& out, double number) { out.put(std::bit_cast<int64_t>(number)); }
double get_real(WireReader& in) { return std::bit_cast<double>(in.get()); }

void put_target(WireWriter& out, const Target& target) {
  out.put_text(target.run);
  put_attempt(out, target.attempt);
  out.put(target.step);
  out.put(target.world_size);
  out.put(static_cast<int>(target.replace));
  out.put_text(target.guide);
  out.put(target.node_local ? 1 : 0);
  out.put(std::ssize(target.metrics));
  for (const auto& [name, value] : target.metrics) {
    out.put_text(name);
    put_real(out, value);
  }
}

Target get_target(WireReader& in) {
  Target target{std::string(in.get_text()), get_attempt(in), in.get(), in.get<int>(),
                in.get<Replace>()};
  target.guide = in.get_text();
  target.node_local = in.get<bool>();
  for (int64_t left = in.get(); left > 0; --left) {
    const std::string name(in.get_text());
    target.metrics[name] = get_real(in);
  }
  return target;
}

// Counts are positive, so 0 stands for none.
void put_terms(WireWriter& out, const Terms& terms) {
  const Best best = terms.retention.best.value_or(Best{"", 0, false});
  out.put(terms.retention.keep.value_or(0));
  out.put(terms.retention.keep_every.value_or(0));
  out.put_text(best.metric);
  out.put(best.count);
  out.put(best.highest ? 1 : 0);
  put_real(out, terms.timeout.count());
  put_real(out, terms.linger.count());
  out.put(terms.write_rate);
}

Terms get_terms(WireReader& in) {
  Terms terms;
  if (const int64_t keep = in.get()) terms.retention.keep = keep;
  if (const int64_t every = in.get()) terms.retention.keep_every = every;
  const Best best{std::string(in.get_text()), in.get(), in.get<bool>()};
  if (best.count != 0) terms.retention.best = best;
  terms.timeout = Seconds(get_real(in));
  terms.linger = Seconds(get_real(in));
  terms.write_rate = in.get();
  return terms;
}

}  // namespace

void put_attempt(WireWriter& out, const native::Attempt& attempt) {
  out.put(static_cast<int64_t>(attempt.job));
  out.put(attempt.serial);
}

native::Attempt get_attempt(WireReader& in) { return {in.get<uint64_t>(), in.get<uint32_t>()}; }

std::string encode_label(const Label& label) {
  WireWriter out;
  put_target(out, label.target);
  out.put(label.rank);
  out.put(label.local_ranks);
  put_terms(out, label.terms);
  out.put(label.taken.time_since_epoch().count());
  out.put(std::ssize(label.files));
  for (const native::DataRecord& file : label.files) {
    out.put(file.number);
    out.put(file.size);
    out.put(file.header_size);
  }
  for (const native::TextRecord& text : {label.values, label.index}) {
    out.put(text.size);
    out.put(static_cast<int64_t>(text.digest));
  }
  out.put(label.is_replica ? 1 : 0);
  out.put_text(label.target.mount);
  out.put(std::ssize(label.weights));
  for (const WeightRange& range : label.weights) {
    out.put(static_cast<int64_t>(range.file));
    out.put(range.offset);
    out.put(range.size);
    out.put(static_cast<int>(range.dtype));
    out.put(range.may_be_mask ? 1 : 0);
  }
  return out.take();
}

Label decode_label(std::string_view bytes) {
  WireReader in(bytes);
  Label label{get_target(in), in.get<int>(), in.get<int>(), get_terms(in),
              Clock::time_point(Clock::duration(in.get()))};
  for (int64_t left = in.get(); left > 0; --left) {
    label.files.push_back({in.get<int>(), in.get(), in.get(), 0});
  }
  label.values = {in.get(), in.get<uint64_t>()};
  label.index = {in.get(), in.get<uint64_t>()};
  label.is_replica = in.get<bool>();
  if (in.done()) {
    fail(Fault::kInvalid, "the snapshots of {} are of another version of Shardkeep",
         quote(label.target.run));
  }
  label.target.mount = in.get_text();
  for (int64_t left = in.get(); left > 0; --left)
    label.weights.push_back(
        {in.get<size_t>(), in.get(), in.get(), in.get<DType>(), in.get<bool>()});
  return label;
}

}  // namespace shardkeep
