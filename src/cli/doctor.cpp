// shardkeep doctor: whether this machine, and a storage, are fit for a job.
#include "doctor/doctor.h"

#include <csignal>

#include "cli/commands.h"
#include "cli/output.h"
#include "doctor/agent_checks.h"
#include "store/machine.h"

namespace shardkeep::cli {
namespace {

using doctor::Finding;
using doctor::Severity;

const char* word_for(Severity severity) {
  constexpr std::array kWords = {"ok", "skipped", "warning", "problem"};
  return kWords.at(static_cast<size_t>(severity));
}

std::string findings_as_json(const std::vector<Finding>& findings, int rank) {
  OrderedJson all = OrderedJson::array();
  for (const auto& [check, severity, found, advice] : findings) {
    all.push_back({{"check", check},
                   {"status", word_for(severity)},
                   {"found", found},
                   {"advice", or_null(advice)}});
  }
  return dump_json(OrderedJson{{"host", host_name()}, {"rank", rank}, {"findings", all}}, 2) + "\n";
}

std::string findings_as_text(const std::vector<Finding>& findings,
                             const std::optional<Launch>& launch) {
  std::string text;
  if (launch) text = fmt::format("rank {} on {}\n", launch->rank, printable(host_name()));
  for (const auto& [check, severity, found, advice] : findings) {
    text += fmt::format("{:9}{:15}{}\n", word_for(severity), check, printable(found));
    if (!advice.empty()) text += fmt::format("{:24}{}\n", "", printable(advice));
  }
  return text;
}

}  // namespace

Status examine(const DoctorArguments& arguments, const Common& common) {
  static_cast<void>(std::signal(SIGXFSZ, SIG_IGN));
  const std::string program = posix_store()->canonical(common.program);
  const std::string shared_memory = posix_store()->canonical(arguments.shared_memory);
  if (arguments.crashes) doctor::save_and_crash(program, arguments.path, shared_memory);
  const std::optional<Launch> launch = find_launch();
  const auto [findings, is_stuck] =
      doctor::examine(common.store, {arguments.path, shared_memory, program, launch, common.io});
  const Severity worst = std::ranges::max(findings, {}, &Finding::severity).severity;
  // In one piece, since the ranks share their output.
  if (!launch || launch->local_rank == 0 || worst >= Severity::kWarning) {
    fmt::print("{}", common.json ? findings_as_json(findings, launch ? launch->rank : 0)
                                 : findings_as_text(findings, launch));
  }
  static_cast<void>(std::fflush(stdout));
  if (is_stuck) std::_Exit(kFinding);
  return worst == Severity::kProblem ? kFinding : kSuccess;
}

}  // namespace shardkeep::cli
