#include "node/slot_header.h"

#include <bit>

#include "base/text.h"

namespace shardkeep {
namespace {

void put_real(WireWriter& out, double number) { out.put(std::bit_cast<int64_t>(number)); }
double get_real(WireReader& in) { return std::bit_cast<double>(in.get()); }

void put_target(WireWriter& out, const SaveAttempt& target) {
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

SaveAttempt get_target(WireReader& in) {
  SaveAttempt target{std::string(in.get_text()), get_attempt(in), in.get(), in.get<int>(),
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
void put_policy(WireWriter& out, const PersistPolicy& policy) {
  const Best best = policy.retention.best.value_or(Best{"", 0, false});
  out.put(policy.retention.keep.value_or(0));
  out.put(policy.retention.keep_every.value_or(0));
  out.put_text(best.metric);
  out.put(best.count);
  out.put(best.highest ? 1 : 0);
  put_real(out, policy.timeout.count());
  put_real(out, policy.linger.count());
  out.put(policy.write_rate);
}

PersistPolicy get_policy(WireReader& in) {
  PersistPolicy policy;
  if (const int64_t keep = in.get()) policy.retention.keep = keep;
  if (const int64_t every = in.get()) policy.retention.keep_every = every;
  const Best best{std::string(in.get_text()), in.get(), in.get<bool>()};
  if (best.count != 0) policy.retention.best = best;
  policy.timeout = Seconds(get_real(in));
  policy.linger = Seconds(get_real(in));
  policy.write_rate = in.get();
  return policy;
}

}  // namespace

int64_t SlotHeader::bytes() const {
  int64_t total = values.size;
  for (const native::DataRecord& file : files) total += file.size;
  return total;
}

void put_attempt(WireWriter& out, const native::Attempt& attempt) {
  out.put(static_cast<int64_t>(attempt.job));
  out.put(attempt.serial);
}

native::Attempt get_attempt(WireReader& in) { return {in.get<uint64_t>(), in.get<uint32_t>()}; }

std::string encode_slot_header(const SlotHeader& header) {
  WireWriter out;
  put_target(out, header.target);
  out.put(header.rank);
  out.put(header.local_ranks);
  put_policy(out, header.policy);
  out.put(header.taken.time_since_epoch().count());
  out.put(std::ssize(header.files));
  for (const native::DataRecord& file : header.files) {
    out.put(file.number);
    out.put(file.size);
    out.put(file.header_size);
  }
  for (const native::TextRecord& text : {header.values, header.index}) {
    out.put(text.size);
    out.put(static_cast<int64_t>(text.digest));
  }
  out.put(header.is_replica ? 1 : 0);
  out.put_text(header.target.mount);
  out.put(std::ssize(header.weights));
  for (const WeightRange& range : header.weights) {
    out.put(static_cast<int64_t>(range.file));
    out.put(range.offset);
    out.put(range.size);
    out.put(static_cast<int>(range.dtype));
    out.put(range.may_be_mask ? 1 : 0);
  }
  return out.take();
}

SlotHeader decode_slot_header(std::string_view bytes) {
  WireReader in(bytes);
  SlotHeader header{get_target(in), in.get<int>(), in.get<int>(), get_policy(in),
                    Clock::time_point(Clock::duration(in.get()))};
  for (int64_t left = in.get(); left > 0; --left) {
    header.files.push_back({in.get<int>(), in.get(), in.get(), 0});
  }
  header.values = {in.get(), in.get<uint64_t>()};
  header.index = {in.get(), in.get<uint64_t>()};
  header.is_replica = in.get<bool>();
  if (in.done()) {
    fail(Fault::kInvalid, "the snapshots of {} are of another version of Shardkeep",
         quote(header.target.run));
  }
  header.target.mount = in.get_text();
  for (int64_t left = in.get(); left > 0; --left)
    header.weights.push_back(
        {in.get<size_t>(), in.get(), in.get(), in.get<DType>(), in.get<bool>()});
  return header;
}

}  // namespace shardkeep
