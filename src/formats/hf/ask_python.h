// Puts a question to the Hugging Face libraries that are installed beside the program.
#pragma once

#include "export/conversion.h"

namespace shardkeep::hf {

struct PythonReply {
  std::string output;
  std::string problem;  // Why there is no output.
};

// Runs `code`, which may use the modules os and sys, and has `question` as its standard input.
PythonReply ask_python(const std::string& code, const std::string& question, const IoOptions& io);

}  // namespace shardkeep::hf
