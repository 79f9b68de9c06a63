#include "run/events.h"

#include <array>
#include <ctime>
#include <future>
#include <sstream>

#include "base/json.h"
#include "base/numbers.h"
#include "native/names.h"
#include "store/machine.h"
#include "store/retrying.h"
#include "store/url.h"

namespace shardkeep {
namespace {

constexpr std::string_view kLogName = "events.jsonl";
constexpr std::string_view kOlderLogName = "events.1.jsonl";

// By EventKind.
constexpr std::array<std::string_view, 9> kEventNames = {
    "start", "commit", "rescue", "delete", "fallback", "non-finite", "failure", "agent", "close"};

// The size limit of the log, and of its older half. An object is written anew for each line.
int64_t log_limit(const std::string& run) { return is_url(run) ? 64 * kKiB : kMiB; }

std::string time_now() {
  timespec now{};
  tm parts{};
  static_cast<void>(std::timespec_get(&now, TIME_UTC));
  ::gmtime_r(&now.tv_sec, &parts);
  std::array<char, 32> text{};
  const size_t size = std::strftime(text.data(), text.size(), "%FT%T", &parts);
  return fmt::format("{}.{:03}Z", std::string_view(text.data(), size), now.tv_nsec / 1'000'000);
}

std::string encode_event(const Event& event) {
  constexpr size_t kLongestMessage = 2000;
  return fmt::format(R"({{"time":"{}","host":{},"process":{},"event":"{}","step":{},"message":{}}})"
                     "\n",
                     time_now(), json_string(host_name()), process_id(),
                     kEventNames.at(static_cast<size_t>(event.kind)),
                     event.step ? std::to_string(*event.step) : "null",
                     json_string(shorten(valid_utf8(event.message), kLongestMessage)));
}

LoggedEvent decode_event(std::string_view line) {
  // What a crash has left of the line before has no line feed.
  const Json json = parse_json(line.substr(std::min(line.rfind(R"({"time":")"), line.size())));
  const Json& step = json.at("step");
  return {json.at("time").get<std::string>(),
          json.at("host").get<std::string>(),
          json_int(json.at("process")),
          json.at("event").get<std::string>(),
          step.is_null() ? std::nullopt : std::optional(json_int(step)),
          json.at("message").get<std::string>()};
}

}  // namespace

void append_event(Store& store, const std::string& run, const Event& event) {
  const RetryScope once(Seconds(0));
  const std::string path = join_path(run, kLogName);
  ignore_errors([&] {
    if (store.append(path, encode_event(event)) < log_limit(run)) return;
    store.rename(path, join_path(run, kOlderLogName), Replace::kYes);
  });
}

void record_event(Store& store, const std::string& run, const Event& event) {
  const RetryScope once(Seconds(0));
  ignore_errors([&] {
    if (store.status(join_path(run, native::kGenerationName))) append_event(store, run, event);
  });
}

void record_event_briefly(std::shared_ptr<Store> store, const std::string& run, Event event) {
  std::packaged_task<void()> task([store = std::move(store), run, event = std::move(event)] {
    record_event(*store, run, event);
  });
  const std::future<void> done = task.get_future();
  try {
    std::thread(std::move(task)).detach();
  } catch (const std::system_error&) {
    return;  // Out of threads.
  }
  done.wait_for(Seconds(0.5));
}

void remove_lone_log(Store& store, const std::string& run) {
  if (store.list(run) == std::vector{std::string(kLogName)}) store.remove(join_path(run, kLogName));
}

std::vector<LoggedEvent> read_events(Store& store, const std::string& run) {
  constexpr int64_t kLargestLog = 64 * kMiB;  // Far above what Shardkeep lets it grow to.
  std::vector<LoggedEvent> events;
  for (const std::string_view name : {kOlderLogName, kLogName}) {
    const std::string path = join_path(run, name);
    if (!store.status(path)) continue;
    std::istringstream lines(read_text(store, path, kLargestLog));
    for (std::string line; std::getline(lines, line);) {
      passes([&] { events.push_back(interpreting(path, [&] { return decode_event(line); })); });
    }
  }
  return events;
}

}  // namespace shardkeep
