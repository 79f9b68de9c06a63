// An output file whose chunks may be written by different processes, at different times.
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
  std::string name;  // A relative path.
  int64_t size = 0;
  Fill fill;            // It leaves zeros in the fields of `crcs`.
  uint64_t digest = 0;  // A digest of everything in it but the values of tensors.
  CrcFields crcs;
  bool is_alone = false;  // It is not written side by side with others, and so gets all buffers.
};

Output text_file(std::string name, std::string text);
// `items` are by `ImageBox::id`.
Output stored_file(std::string name, Image image, std::shared_ptr<const Sources> sources,
                   std::vector<Listed> items);

// Copies `bytes`, which belong at `at`, into `out`, which is at `offset`, as far as they overlap.
void paint(std::span<std::byte> out, int64_t offset, int64_t at, std::string_view bytes);

// A range of a file, from a multiple of kBlockSize to another or to the file's end.
struct Chunk {
  size_t file = 0;
  int64_t begin = 0;
  int64_t end = 0;
  // These are known once it is written.
  uint64_t digest = 0;              // Of `checksums`.
  std::vector<uint32_t> shares;     // Its share of the CRC of each range that it meets.
  std::vector<uint64_t> checksums;  // Of its blocks.

  int64_t size() const { return end - begin; }
};

// Writes the chunk durably, with those CRCs that depend on no other chunk.
void write_chunk(WriteFile& file, const Output& output, Chunk& chunk, const IoOptions& io);

// Whether `file` still has what was written. If so, the chunk's checksums are filled in.
bool is_intact(const ReadFile& file, const Output& output, Chunk& chunk, const IoOptions& io);

// Fills in the other CRCs, durably, given all of the file's chunks.
void finish_crcs(WriteFile& file, const Output& output, std::span<const Chunk> chunks,
                 const IoOptions& io);

}  // namespace shardkeep
