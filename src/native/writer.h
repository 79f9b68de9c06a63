// Writes one rank's files of an attempt.
#pragma once

#include <variant>

#include "engine/image.h"
#include "engine/io_options.h"
#include "native/manifest.h"

namespace shardkeep::native {

// A file's bytes, in aligned memory, with the checksums of its blocks.
struct InMemory {
  const std::byte* data = nullptr;
  std::span<const uint64_t> checksums;
  std::shared_ptr<const void> owner;  // If it is set, it keeps `data` mapped.
};

// A file that is already durable under its name.
struct Present {
  std::span<const uint64_t> checksums;
};

// What a rank writes. It refers to the content, and does not own it.
struct Payload {
  struct File {
    int number = 0;
    int64_t size = 0;
    int64_t header_size = 0;
    std::variant<InMemory, Fill, Present> content;
  };
  int rank = 0;
  std::vector<File> files;
  std::string_view values;
  std::string_view index;  // Only rank 0 writes it.
};

// May make `path` a link to a file that has `content`, and says whether it did.
using Linker = std::function<bool(const std::string& path, std::span<const std::byte> content,
                                  uint64_t digest)>;

// `folder` must be there. When it returns, the files and their names are durable. It may leave
// files behind if it fails.
// `link` is offered the files of frozen tensors.
RankRecord write_rank(Store& store, const std::string& folder, const Attempt& attempt,
                      const Payload& payload, const IoOptions& io, const Linker& link = {});

}  // namespace shardkeep::native
