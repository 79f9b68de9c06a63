#include "store/process.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstdlib>

#include "base/error.h"
#include "base/text.h"
#include "store/descriptor.h"
#include "store/store.h"

namespace shardkeep {
namespace {

std::vector<char*> argv_of(const std::vector<std::string>& arguments) {
  std::vector<char*> argv;
  argv.reserve(arguments.size() + 1);
  for (const std::string& argument : arguments) argv.push_back(const_cast<char*>(argument.c_str()));
  argv.push_back(nullptr);
  return argv;
}

Descriptor input_with(std::string_view text) {
  Descriptor fd(text.empty() ? ::open("/dev/null", O_RDONLY | O_CLOEXEC)
                             : ::memfd_create("input", MFD_CLOEXEC));
  if (!fd || (!text.empty() && ::pwrite(fd.get(), text.data(), text.size(), 0) != std::ssize(text)))
    fail_errno("prepare the input of", "a program");
  return fd;
}

pid_t spawn(const std::vector<std::string>& arguments, const Descriptor& input,
            const Descriptor& errors, const Descriptor& output = Descriptor()) {
  const std::vector<char*> argv = argv_of(arguments);
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, errors.get(), STDERR_FILENO);
  ::posix_spawn_file_actions_adddup2(&actions, input.get(), STDIN_FILENO);
  output ? ::posix_spawn_file_actions_adddup2(&actions, output.get(), STDOUT_FILENO)
         : ::posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  posix_spawnattr_t attributes;
  ::posix_spawnattr_init(&attributes);
  sigset_t none;
  ::sigemptyset(&none);
  ::posix_spawnattr_setsigmask(&attributes, &none);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);
  pid_t child = 0;
  const int code = ::posix_spawnp(&child, argv[0], &actions, &attributes, argv.data(), environ);
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&actions);
  errno = code;
  if (code != 0) fail_errno("run", arguments[0]);
  return child;
}

Descriptor collector() {
  Descriptor fd(::memfd_create("output", MFD_CLOEXEC));
  if (!fd) fail_errno("prepare the output of", "a program");
  return fd;
}

std::string collected_in(const Descriptor& fd) {
  std::string text(static_cast<size_t>(::lseek(fd.get(), 0, SEEK_END)), '\0');
  if (::pread(fd.get(), text.data(), text.size(), 0) != std::ssize(text))
    fail_errno("read the output of", "a program");
  return text;
}

}  // namespace

std::string output_of(const std::vector<std::string>& arguments, std::string_view input,
                      Seconds timeout, const std::function<void()>& check) {
  const Descriptor output = collector();
  const Descriptor errors = collector();
  const pid_t child = spawn(arguments, input_with(input), errors, output);
  int status = 0;
  try {
    for (const auto start = Clock::now(); ::waitpid(child, &status, WNOHANG) == 0;) {
      check();
      if (Clock::now() - start > timeout)
        fail(Fault::kTimeout, "{} has not answered in {} s", quote(arguments[0]), timeout.count());
      ::poll(nullptr, 0, 10);
    }
  } catch (...) {
    ::kill(child, SIGKILL);
    uninterrupted([&] { return ::waitpid(child, &status, 0); });
    throw;
  }
  if (status == 0) return collected_in(output);
  std::string said = collected_in(errors);
  said.erase(said.find_last_not_of('\n') + 1);
  fail(Fault::kInvalid, "{} failed: {}", quote(arguments[0]),
       said.empty() ? std::string(kNoMessage) : printable(said.substr(said.rfind('\n') + 1)));
}

std::string output_of_python(const std::string& code, std::string_view input, Seconds timeout,
                             const std::function<void()>& check) {
  const std::string start = "import os, sys\nsys.path[:] = filter(None, sys.path)\n";
  return output_of({find_python(), "-c", start + code}, input, timeout, check);
}

std::string find_python() {
  if (const char* given = std::getenv("SHARDKEEP_PYTHON")) return given;
  const auto store = posix_store();
  const std::string beside = join_path(parent_of(store->canonical("/proc/self/exe")), "python3");
  return store->status(beside) ? beside : "python3";
}

void start_daemon(const std::vector<std::string>& arguments, std::string_view input,
                  Seconds timeout) {
  std::array<int, 2> ends{};
  auto no_fork = hold_off_forks();
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) fail_errno("make a pipe for", arguments[0]);
  const Descriptor errors(ends[0]);
  Descriptor written = Descriptor::uninherited(ends[1]);
  no_fork.unlock();
  const pid_t child = spawn(arguments, input_with(input), written);
  written = Descriptor();

  std::string said;
  bool ended = false;
  for (const auto start = Clock::now(); !ended && Clock::now() - start < timeout;) {
    pollfd event{errors.get(), POLLIN, 0};
    if (::poll(&event, 1, 100) <= 0) continue;
    std::array<char, 1024> text{};
    const ssize_t count = uninterrupted([&] { return ::read(ends[0], text.data(), text.size()); });
    ended = count <= 0;
    if (!ended) said.append(text.data(), static_cast<size_t>(count));
  }
  int status = 0;
  uninterrupted([&] { return ::waitpid(child, &status, ended ? 0 : WNOHANG); });
  if (!ended || status != 0 || !said.empty()) {
    fail(Fault::kIo, "{} did not start: {}", quote(arguments[0]),
         said.empty() ? (ended ? "it ended with no message" : "it does not answer")
                      : printable(said.substr(0, said.find('\n'))));
  }
}

void become(const std::vector<std::string>& arguments) {
  const std::vector<char*> argv = argv_of(arguments);
  ::execvp(argv[0], argv.data());
  fail_errno("run", arguments[0]);
}

void detach() {
  const pid_t child = ::fork();
  if (child < 0) fail_errno("fork", "the agent");
  if (child > 0) ::_exit(0);
  ::setsid();
  for (const std::string& name : posix_store()->list("/proc/self/fd")) {
    const int64_t fd = parse_digits(name).value_or(0);
    if (fd > STDERR_FILENO) ::close(static_cast<int>(fd));
  }
}

void report_ready() {
  // Its starter's folder may be on a file system that someone wants to unmount.
  if (::chdir("/") != 0) fail_errno("enter", "/");
  const Descriptor nowhere(::open("/dev/null", O_WRONLY));
  if (!nowhere) fail_errno("open", "/dev/null");
  ::dup2(nowhere.get(), STDERR_FILENO);
}

}  // namespace shardkeep
