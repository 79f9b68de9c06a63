// Lays out a file of zip archives, one after another, whose members are texts and boxes of tensors.
#pragma once

#include "engine/output.h"

namespace shardkeep::zip {

// Members are stored, and their data is aligned to 64 bytes, in the archive and in the file.
class Writer {
 public:
  struct Extent {
    int64_t offset;
    int64_t size;
  };

  void add_text(const std::string& name, std::string_view text);
  // `box.offset` is set here.
  void add_box(const std::string& name, ImageBox box);
  // Ends the archive of the members that were added since the last call.
  Extent finish_archive();

  int64_t size() const { return size_; }
  // This writer and the arguments must outlive the result.
  Output output(std::string name, const Sources& sources, const std::vector<Listed>& items) const;

 private:
  struct Placed {
    std::string name;
    int64_t header;  // From the start of its archive.
    int64_t begin;
    int64_t end;
  };
  struct Text {
    int64_t offset;
    std::string bytes;
  };

  void put(std::string_view bytes);
  void put_numbers(std::initializer_list<std::pair<int64_t, size_t>> numbers);
  void put_crc(size_t member);
  void begin_member(const std::string& name, int64_t size);
  void end_member();
  void put_entry(size_t member);

  int64_t size_ = 0;
  int64_t archive_start_ = 0;
  size_t first_member_ = 0;
  Image image_;
  std::vector<Placed> members_;
  std::vector<Text> texts_;
  std::vector<CrcFields::Field> crc_fields_;
};

}  // namespace shardkeep::zip
