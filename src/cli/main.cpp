// The entry of the shardkeep program. For URLs it hands over to Python, which has their clients.
#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/program.h"
#include "store/client.h"
#include "store/process.h"
#include "store/url.h"

namespace shardkeep::cli {
namespace {

// Nothing is imported from the current folder, which may be a checkpoint's.
constexpr const char* kBootstrap = R"(import sys
sys.path[:] = filter(None, sys.path)
try:
    from shardkeep._storage.program import main
except ImportError as error:
    print(f"shardkeep: a URL needs the Python package, and in {sys.executable}: {error}."
          " Install it, or set SHARDKEEP_PYTHON to a Python that has it", file=sys.stderr)
    sys.exit(2)
main())";

int hand_over(std::vector<std::string> arguments) {
  try {
    for (const std::string& argument : arguments) {
      if (is_url(argument)) normal_url(argument);
    }
    arguments.insert(arguments.begin(), {find_python(), "-c", kBootstrap});
    become(arguments);
  } catch (const Error& error) {
    const char* hint = error.fault() == Fault::kInvalid
                           ? ""
                           : ". A URL needs Python with the package; SHARDKEEP_PYTHON can name it";
    static_cast<void>(std::fprintf(stderr, "shardkeep: %s%s\n", error.what(), hint));
    return kTrouble;
  }
}

bool names_url(std::string_view argument) {
  if (argument.starts_with("--")) argument.remove_prefix(argument.find('=') + 1);
  return is_url(argument);
}

}  // namespace
}  // namespace shardkeep::cli

int main(int argc, char** argv) {
  using namespace shardkeep;
  if (std::any_of(argv + 1, argv + argc, cli::names_url)) {
    return cli::hand_over({argv + 1, argv + argc});
  }
  return cli::run_program(routing_store(nullptr), "/proc/self/exe", argc, argv);
}
