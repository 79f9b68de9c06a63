// Writes objects in parts.
#pragma once

#include "store/client.h"

namespace shardkeep {

// A store keeps the parts of an unfinished upload for ever, and lists them nowhere among the
// objects. So each upload has a note: a small object that names it, under the name of the file
// that it stands for with this ending. To list or remove that file is to list or abort the upload.
constexpr std::string_view kNoteEnding = ".shardkeep-upload";

// Aborts the upload that `file` stands for, if there is one.
void abort_noted_upload(Client& client, const std::string& file);

// An upload with such a note. The destructor aborts it unless it was completed.
class NotedUpload {
 public:
  // `url` is `file` itself, or lies in or below its folder.
  NotedUpload(std::shared_ptr<Client> client, const std::string& url, const std::string& file,
              int64_t parts);
  ~NotedUpload();
  NotedUpload(const NotedUpload&) = delete;
  NotedUpload& operator=(const NotedUpload&) = delete;

  // These two are thread-safe, and count parts from 0.
  void put(int64_t part, std::span<const std::byte> bytes);
  void copy(int64_t part, const std::string& from, int64_t offset, int64_t size);
  Client::Completion complete(Replace replace);
  // Completes the upload, and checks that the object has `size` bytes.
  void finish(int64_t size);

  [[noreturn]] void fail_aborted() const;

 private:
  void keep(int64_t part, std::optional<std::string> tag);
  void end() noexcept;

  std::shared_ptr<Client> client_;
  Client::Upload upload_;
  std::string note_;  // Empty where there is none.
  std::vector<std::string> tags_;
  bool over_ = false;
};

// The smallest part size, from `least` on, that keeps within S3's limit on the number of parts.
int64_t part_size_for(int64_t size, int64_t least);

std::unique_ptr<WriteFile> create_object(std::shared_ptr<Client> client, const std::string& url,
                                         int64_t size, FileUse use);

}  // namespace shardkeep
