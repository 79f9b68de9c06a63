// shardkeep inspect --html.
#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "base/text.h"
#include "cli/html.h"
#include "cli/inspection.h"

namespace shardkeep::cli {
namespace {

constexpr int64_t kMostDrawn = 1024;  // Of one tensor's pieces.

constexpr std::string_view kHead = R"(<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; font: 14px/1.45 system-ui, sans-serif }
body { max-width: 1080px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.5em } h2 { font-size: 1.15em; margin: 1.8em 0 .5em }
table { border-collapse: collapse }
th, td { padding: .2em 1.2em .2em 0; text-align: left; vertical-align: top }
th, .number, .word { white-space: nowrap } .number { text-align: right }
.list td { border-top: 1px solid #8884 }
.bar { display: flex; width: min(320px, 25vw); height: 1em; margin-top: .25em }
.key { display: inline-block; width: .8em; height: .8em; margin-right: .4em }
.damaged, .failure { color: #d33 } .incomplete, .superseded, p, small { color: #888 }
.cuts { display: grid; grid-template-columns: repeat(auto-fill, minmax(310px, 1fr)); gap: 1em }
figure { margin: 0; padding: .8em; border: 1px solid #8884; border-radius: 6px }
figure p, ul { margin: .3em 0 0; padding: 0; list-style: none; font-size: .9em }
svg { display: block; margin: .5em 0; background: #8883 } .edge { stroke: #0006; stroke-width: .6 }
text { font-size: 11px; text-anchor: middle; dominant-baseline: central; pointer-events: none }
small { display: inline-block } summary { cursor: pointer; color: #888 }
</style>
)";

int64_t sum_of(std::span<const int64_t> parts) {
  return std::accumulate(parts.begin(), parts.end(), int64_t{0});
}

// Two cells: the sum, and a bar that has the parts in the colors from `first_color` on.
std::string size_cells(std::span<const int64_t> parts, int64_t most, size_t first_color = 0) {
  std::string html =
      fmt::format(R"(<td class="number">{}<td><div class="bar">)", format_bytes(sum_of(parts)));
  for (size_t i = 0; i < parts.size(); ++i) {
    if (parts[i] == 0) continue;
    html += fmt::format(
        R"(<span title="{}" style="width:{:.2f}%;background:{}"></span>)", format_bytes(parts[i]),
        100 * static_cast<double>(parts[i]) / static_cast<double>(most), color_of(first_color + i));
  }
  return html + "</div>";
}

void steps_section(const std::vector<StepSurvey>& steps) {
  int64_t most = 0;
  for (const StepSurvey& step : steps) most = std::max(most, step.bytes.value_or(0));
  fmt::print(R"(<h2>Steps</h2><table class="list" id="steps"><tr><th class="number">step<th>state)"
             R"(<th class="number">ranks<th class="number">size<th><th>)");
  for (const StepSurvey& step : steps) {
    fmt::print(R"(<tr><td class="number">{0}<td class="word {1}">{1}<td class="number">{2}{3})"
               "<td>{4}\n",
               step.step, step.state, step.world_size ? std::to_string(*step.world_size) : "",
               step.bytes ? size_cells({&*step.bytes, 1}, most) : "<td><td>",
               as_html(notes_on(step)));
  }
  fmt::print("</table>\n");
}

void groups_section(const std::vector<GroupTotal>& groups) {
  int64_t most = 0;
  for (const GroupTotal& group : groups) most = std::max(most, group.bytes);
  fmt::print(R"(<h2>Sizes by group</h2><table class="list" id="groups"><tr><th>group)"
             R"(<th class="number">tensors<th class="number">values<th class="number">size<th>)");
  for (size_t i = 0; i < groups.size(); ++i) {
    const GroupTotal& group = groups[i];
    fmt::print(R"(<tr><td><span class="key" style="background:{}"></span>{})"
               R"(<td class="number">{}<td class="number">{}{})",
               color_of(i), as_html(group.key), group.tensors, group.values,
               size_cells({&group.bytes, 1}, most, i));
  }
  fmt::print("</table>\n");
}

// Whether the two are ranks that follow each other and hold as much.
bool goes_on(const Owner& a, const Owner& b) {
  return a.rank && b.rank && *a.rank + 1 == *b.rank && a.bytes == b.bytes;
}

void owners_section(const std::vector<Owner>& owners) {
  constexpr size_t kMostApart = 16;
  int64_t most = 0;
  for (const Owner& owner : owners) most = std::max(most, sum_of(owner.bytes));
  const bool has_ranks = !owners.empty() && owners[0].rank;
  fmt::print(
      R"(<h2>Sizes by {}</h2><p>The tensors that each has stored, in the groups' colors.</p>)"
      R"(<table class="list" id="ranks">)",
      has_ranks ? "rank" : "file");
  for (size_t first = 0, last = 0; first < owners.size(); first = ++last) {
    const Owner& owner = owners[first];
    while (owners.size() > kMostApart && last + 1 < owners.size() &&
           goes_on(owners[last], owners[last + 1]))
      ++last;
    if (sum_of(owner.bytes) == 0) continue;
    const std::string label = last == first
                                  ? as_html(owner.label)
                                  : fmt::format("each of ranks {}-{}", owner.rank.value_or(0),
                                                owners[last].rank.value_or(0));
    fmt::print("<tr><td>{}{}\n", label, size_cells(owner.bytes, most));
  }
  fmt::print("</table>\n");
}

void cuts_section(const LayoutSurvey& layout) {
  constexpr size_t kShownAtOnce = 3;
  fmt::print(
      "<h2>How the tensors are cut</h2><p>Tensors that are cut alike share a picture. A "
      R"(number is a rank; point at a piece for its range.</p><div class="cuts">)");
  for (const CutPattern& pattern : layout.patterns) {
    fmt::print("<figure><b>{}</b> in {}{}<ul>", to_string(pattern.shape),
               count_of(pattern.pieces, "piece"), picture_of(pattern, layout.owners));
    const size_t count = pattern.tensors.size();
    for (size_t i = 0; i < count; ++i) {
      if (i == kShownAtOnce) fmt::print("</ul><details><summary>{} more</summary><ul>", count - i);
      const Listed& tensor = *pattern.tensors[i];
      const std::string& owner = tensor.entry->tied_to;
      fmt::print(
          "<li><span>{}</span> <small>{}, {}</small>\n", as_html(tensor.name),
          name_of(tensor.item.spec->dtype),
          owner.empty() ? format_bytes(tensor.item.spec->bytes()) : "tied to " + as_html(owner));
    }
    fmt::print("</ul>{}</figure>\n", count > kShownAtOnce ? "</details>" : "");
  }
  fmt::print("</div>\n");
}

void values_section(std::span<const Listed> items) {
  std::string rows;
  for (const Listed& listed : items) {
    if (listed.item.spec->kind == Kind::kTensor || !listed.entry->tied_to.empty()) continue;
    rows +=
        fmt::format("<tr><td>{}<td>{}\n", as_html(listed.name), as_html(glimpse_of(listed.item)));
  }
  if (!rows.empty())
    fmt::print(R"(<h2>Values</h2><table class="list" id="values">{}</table>)", rows);
}

}  // namespace

void print_page(const Inspection& inspection) {
  fmt::print("{0}<title>{1}</title>\n<h1>{1}</h1>\n", kHead, as_html(inspection.path));
  if (!inspection.steps.empty()) steps_section(inspection.steps);
  if (inspection.failure)
    fmt::print(R"(<p class="failure">{}</p>)", as_html(inspection.failure->what()));
  if (inspection.checkpoint) {
    const Checkpoint& checkpoint = *inspection.checkpoint;
    const std::vector<Listed> items = list_items(checkpoint.catalog, checkpoint.world_size);
    const LayoutSurvey layout = survey_layout(checkpoint, items, kMostDrawn);
    fmt::print("<h2>Checkpoint</h2><table>");
    for (const auto& [what, fact] : facts_of(checkpoint, items))
      fmt::print("<tr><th>{}<td>{}\n", what, as_html(fact));
    fmt::print("</table>\n");
    groups_section(layout.groups);
    owners_section(layout.owners);
    cuts_section(layout);
    values_section(items);
  }
  fmt::print("</html>\n");
}

}  // namespace shardkeep::cli
