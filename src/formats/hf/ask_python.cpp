#include "formats/hf/ask_python.h"

#include "store/process.h"

namespace shardkeep::hf {

PythonReply ask_python(const std::string& code, const std::string& question, const IoOptions& io) {
  constexpr const char* kOffline = "os.environ['HF_HUB_OFFLINE'] = '1'\n";
  constexpr Seconds kPatience(300);
  PythonReply reply;
  const auto failure = capture_error([&] {
    reply.output = output_of_python(kOffline + code, question, kPatience, [&] { io.check(); });
  });
  if (failure && failure->fault() == Fault::kTimeout) throw Error(*failure);
  if (failure) reply.problem = failure->what();
  return reply;
}

}  // namespace shardkeep::hf
