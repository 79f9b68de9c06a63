// A file that can be written in stints: ranges that may be done by different processes, at
// different times.
#pragma once

#include "engine/image.h"
#include "engine/io_options.h"

namespace shardkeep {

// Where a file holds the CRC-32 of ranges of itself. Both lists ascend, a field comes after its
// range, and no field lies in a range.
struct CrcFields {
  struct Range {
    int64_t begin;
    int64_t end;
  };
  struct Field {
    int64_t offset;
    size_t range;
  };
  std::vector<Range> ranges;
  std::vector<Field> fields;
};

struct Output {
  std::string name;  // It may lead into folders.
  int64_t size = 0;
  Fill fill;            // It leaves zeros in the fields of `crcs`.
  uint64_t digest = 0;  // Of all that is in it but the values of tensors.
  CrcFields crcs;
  bool is_alone = false;  // It is not written side by side with others, and so gets all buffers.
};

Output text_file(std::string name, std::string text);
// `items` are by `ImageBox::id`.
Output stored_file(std::string name, Image image, std::shared_ptr<const Sources> sources,
                   std::vector<Listed> items);

// Copies what lies in `out`, which is at `offset`, of `bytes`, which are at `at`.
void paint(std::span<std::byte> out, int64_t offset, int64_t at, std::string_view bytes);

// It starts at a multiple of kBlockSize, and ends at one or with the file.
struct Chunk {
  size_t file = 0;
  int64_t begin = 0;
  int64_t end = 0;
  // These are known once it is written.
  uint64_t digest = 0;              // Of `checksums`.
  std::vector<uint32_t> shares;     // Of the CRC of each range that it meets.
  std::vector<uint64_t> checksums;  // Of its blocks.

  int64_t size() const { return end - begin; }
};

// Fills in the CRCs that it can know, and makes the bytes durable.
void write_chunk(WriteFile& file, const Output& output, Chunk& chunk, const IoOptions& io);

// Whether `file` still has what was written. If so, the stint has its checksums again.
bool is_intact(const ReadFile& file, const Output& output, Chunk& chunk, const IoOptions& io);

// Fills in the other CRCs, durably, given all of the file's stints.
void finish_crcs(WriteFile& file, const Output& output, std::span<const Chunk> chunks,
                 const IoOptions& io);

}  // namespace shardkeep
