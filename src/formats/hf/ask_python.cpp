#include "formats/hf/ask_python.h"

#include "store/process.h"

namespace shardkeep::hf {

PythonReply ask_python(const std::string& code, const std::string& question, const IoOptions& io) {
  // Nothing is imported from the current folder, which may be a checkpoint's, and nothing is
  // fetched.
  constexpr const char* kStart = R"(import os, sys
sys.path[:] = filter(None, sys.path)
os.environ["HF_HUB_OFFLINE"] = "1"
)";
  constexpr Seconds kPatience(300);
  PythonReply reply;
  const auto failure = capture_error([&] {
    reply.output =
        output_of({find_python(), "-c", kStart + code}, question, kPatience, [&] { io.check(); });
  });
  if (failure && failure->fault() == Fault::kTimeout) throw Error(*failure);
  if (failure) reply.problem = failure->what();
  return reply;
}

}  // namespace shardkeep::hf
