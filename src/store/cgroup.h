// The control groups of this process, and the kernel's small files of numbers.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace shardkeep {

// The folders of this process's group and its ancestors, in version 2 and under `controller` of
// version 1. They need not exist: a container sees only its own, at the top. `root` stands for "/".
std::vector<std::string> cgroup_folders(std::string_view controller, const std::string& root = "");

// Returns the words of a file in /proc or /sys; none if it is not there.
std::vector<std::string> kernel_words(const std::string& path);
// The number after the word `key`, or the first word's if `key` is empty.
std::optional<int64_t> kernel_number(const std::string& path, std::string_view key = {});

}  // namespace shardkeep
