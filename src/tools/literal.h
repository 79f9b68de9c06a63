// Shows a plain value as a person would write it in Python.
#pragma once

#include <string>
#include <string_view>

namespace shardkeep {

// "(0.9, 0.999)" for the stored text {"$tuple":[0.9,0.999]}. The result is printable, and has at
// most `most` characters. A value that cannot be understood is shown as it is stored.
std::string python_literal(std::string_view json, size_t most);

}  // namespace shardkeep
