// shardkeep diff: where two checkpoints differ.
#include "tools/diff.h"

#include <array>

#include "cli/commands.h"
#include "cli/output.h"
#include "cli/progress.h"
#include "cli/table.h"
#include "open/formats.h"

namespace shardkeep::cli {
namespace {

const char* label(Difference::Cause cause) {
  constexpr std::array kLabels = {"only in A", "only in B", "kind", "shape", "dtype", "values"};
  return kLabels.at(static_cast<size_t>(cause));
}

bool has_unread(const Checkpoint& checkpoint) {
  return std::ranges::any_of(checkpoint.notes,
                             [](const Note& note) { return note.is_gap && !note.names.empty(); });
}

bool lacks_rule(const Checkpoint& checkpoint) {
  return std::ranges::any_of(checkpoint.left_out, &LeftOut::is_gap);
}

}  // namespace

Status diff(const std::string& a, const std::string& b, const Common& common) {
  const Checkpoint first = open_checkpoint(common.store, a, guide_options_of(common.guide));
  // The guide is A's, but B may need it to be read at all.
  Checkpoint second = open_checkpoint(common.store, b);
  if (format_named(second.format).has_ranks || lacks_rule(second)) {
    GuideOptions guide_options = guide_options_of(common.guide, GuideOptions::kOwnNames);
    guide_options.reverse = false;
    second = open_checkpoint(common.store, b, guide_options);
  }
  print_notes(first);
  print_notes(second);
  ProgressBar bar("comparing");
  const Comparison result = shardkeep::diff(first, second, bar.attach(common.io),
                                            [&](int64_t bytes) { bar.start(bytes); });
  bar.clear();

  if (result.differences.empty() && (has_unread(first) || has_unread(second)))
    fail(Fault::kInvalid, "what could be read is equal, but some tensors are left out");
  const bool equal = result.differences.empty();
  if (common.json) {
    OrderedJson differences = OrderedJson::array();
    for (const Difference& d : result.differences) {
      differences.push_back(
          {{"name", d.name}, {"difference", label(d.cause)}, {"detail", d.detail}});
    }
    print_json({{"a", first.path},
                {"b", second.path},
                {"equal", equal},
                {"compared", result.compared},
                {"differences", std::move(differences)}});
  } else {
    fmt::print("A  {}\nB  {}\n", printable(first.path), printable(second.path));
    Table table({"name", "difference", "detail"});
    for (const Difference& d : result.differences) table.add({d.name, label(d.cause), d.detail});
    table.print();
    fmt::print("\n{}; {} in both\n",
               equal ? "equal" : count_of(std::ssize(result.differences), "difference"),
               count_of(result.compared, "name"));
  }
  return equal ? kSuccess : kFinding;
}

}  // namespace shardkeep::cli
