#include "cli/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cmath>

#include "base/text.h"

namespace shardkeep::cli {
namespace {

int terminal_width() {
  winsize size{};
  return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

std::string format_duration(double seconds) {
  const auto whole = static_cast<int64_t>(std::ceil(seconds));
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

}  // namespace

ProgressBar::ProgressBar(std::string label, bool is_wanted)
    : label_(std::move(label)), enabled_(is_wanted && ::isatty(STDERR_FILENO) != 0) {}

void ProgressBar::start(int64_t total) {
  const MutexLock lock(mutex_);
  total_ = total;
  done_ = 0;
  started_ = Clock::now();
}

IoOptions ProgressBar::attach(IoOptions io) {
  if (!enabled_) return io;
  io.progress = [this, inner = io.progress](int64_t bytes) {
    advance(bytes);
    if (inner) inner(bytes);
  };
  return io;
}

void ProgressBar::advance(int64_t bytes) {
  const MutexLock lock(mutex_);
  done_ = std::min(done_ + bytes, total_);
  if (done_ == 0 || (visible_ && seconds_since(drawn_) < 0.1)) return;
  const double share = static_cast<double>(done_) / static_cast<double>(total_);
  const double rate = static_cast<double>(done_) / std::max(seconds_since(started_), 1e-6);
  const std::string figures =
      fmt::format("{:3.0f}%  {} of {}  {}/s  {} left", 100 * share, format_bytes(done_),
                  format_bytes(total_), format_bytes(static_cast<int64_t>(rate)),
                  format_duration(static_cast<double>(total_ - done_) / rate));
  const int columns = terminal_width();
  const auto width = static_cast<size_t>(std::clamp(columns - 68, 4, 40));
  std::string bar(static_cast<size_t>(share * static_cast<double>(width)), '#');
  bar.resize(width, '-');
  const std::string line = fmt::format("{} [{}] {}", label_, bar, figures);
  fmt::print(stderr, "\r{}\x1b[K", line.substr(0, static_cast<size_t>(columns - 1)));
  drawn_ = Clock::now();
  visible_ = true;
}

void ProgressBar::clear() {
  const MutexLock lock(mutex_);
  if (std::exchange(visible_, false)) static_cast<void>(std::fputs("\r\x1b[K", stderr));
}

}  // namespace shardkeep::cli
