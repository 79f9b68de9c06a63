// What Shardkeep asks of the client of an object store. The Python package supplies one.
#pragma once

#include "store/store.h"

namespace shardkeep {

// Thread-safe. Each call takes URLs in normal form, makes a bounded number of tries within a
// bounded time, and fails with Fault::kIo. A change is durable, and seen by all, once it returns.
class Client {
 public:
  virtual ~Client() = default;

  struct Got {
    int64_t size = 0;     // Of the whole object.
    std::string version;  // Changes with its content. Empty where the store does not tell.
  };
  // Reads as much of `out` as the object has from `offset` on. Returns nothing if it is not there.
  virtual std::optional<Got> get(const std::string& url, int64_t offset,
                                 std::span<std::byte> out) = 0;
  // Returns nothing unless `url` is an object.
  virtual std::optional<int64_t> size_of(const std::string& url) = 0;
  virtual bool is_folder(const std::string& url) = 0;
  // The names of the objects and folders in a folder, from all pages.
  virtual std::vector<std::string> list(const std::string& url) = 0;

  // Returns false if the object exists and is not to be replaced.
  virtual bool put(const std::string& url, std::span<const std::byte> bytes, Replace replace) = 0;
  // Copies within the store. Returns false if `from` is not there.
  virtual bool copy(const std::string& from, const std::string& to) = 0;
  // Removing an object that is not there is no error.
  virtual void remove(const std::string& url) = 0;

  // Whether the store has real folders, as HDFS does. Only such stores get the next three calls.
  virtual bool has_folders(const std::string& url) = 0;
  virtual void make_folder(const std::string& url) = 0;
  virtual void remove_folder(const std::string& url) = 0;
  // Returns false if `from` is not there.
  virtual bool move(const std::string& from, const std::string& to) = 0;

  // Whether uploads are as S3's: their parts may be sent in any order or be copied, they show only
  // once complete, and any process can abort them. Otherwise an upload is a stream.
  virtual bool has_parts(const std::string& url) = 0;
  struct Upload {
    std::string url;
    std::string id;
  };
  virtual std::string begin_upload(const std::string& url) = 0;
  // These two return the part's tag, or nothing if the upload has been aborted. Parts count from 1.
  virtual std::optional<std::string> put_part(const Upload& upload, int number,
                                              std::span<const std::byte> bytes) = 0;
  virtual std::optional<std::string> copy_part(const Upload& upload, int number,
                                               const std::string& from, int64_t offset,
                                               int64_t size) = 0;
  enum class Completion : uint8_t {
    kDone,
    kTaken,  // The object is there, and is not to be replaced.
    kGone,   // The upload has been aborted, or an earlier try of this call has completed it.
  };
  virtual Completion complete(const Upload& upload, const std::vector<std::string>& tags,
                              Replace replace) = 0;
  // Aborting an upload that has ended is no error.
  virtual void abort(const Upload& upload) = 0;

  // See Store::access_digest.
  virtual uint64_t access_digest() = 0;
};

// The store for URLs.
std::shared_ptr<Store> object_store(std::shared_ptr<Client> client);

// The store for URLs and local paths alike. With no `client`, each use of a URL fails.
std::shared_ptr<Store> routing_store(std::shared_ptr<Client> client);

}  // namespace shardkeep
