#include "api/bridge.h"

#include <cstdio>
#include <filesystem>

#include "base/text.h"
#include "store/url.h"

namespace shardkeep::v1 {
namespace {

class UsersGroup : public core::Group {
 public:
  explicit UsersGroup(v1::Group& group) : group_(group), rank_(group.rank()), size_(group.size()) {
    if (rank_ < 0 || rank_ >= size_)
      fail(Fault::kInvalid, "a Group of size {} cannot have a rank {}", size_, rank_);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void sum(std::span<uint64_t> words, const std::string& phase) override {
    if (size_ == 1 || words.empty()) return;
    try {
      group_.sum(words);
    } catch (const std::exception& error) {
      fail(Fault::kTimeout, "the Group failed on rank {} in {}: {}", rank_, phase, error.what());
    }
  }

 private:
  v1::Group& group_;
  int rank_;
  int size_;
};

Error::Kind kind_of(Fault fault) {
  switch (fault) {
    case Fault::kInvalid:
      return Error::Kind::kInvalid;
    case Fault::kNotFound:
      return Error::Kind::kNotFound;
    case Fault::kDamaged:
      return Error::Kind::kDamaged;
    case Fault::kTimeout:
      return Error::Kind::kTimeout;
    case Fault::kDisplaced:
      return Error::Kind::kDisplaced;
    case Fault::kIo:
    case Fault::kCancelled:  // This interface has no means to cancel.
      break;
  }
  return Error::Kind::kIo;
}

}  // namespace

Error to_public(const core::Error& error) { return {kind_of(error.fault()), error.what()}; }

core::DType to_core(DType dtype) {
  constexpr DType kLast = DType::kFloat6E3M2Packed;
  static_assert(static_cast<int>(kLast) == static_cast<int>(core::DType::kFloat6E3M2Packed));
  if (dtype > kLast) fail(Fault::kInvalid, "there is no DType number {}", static_cast<int>(dtype));
  return static_cast<core::DType>(dtype);
}

core::Box to_core(const Box& box) { return {core::Dims(box.offset), core::Dims(box.shape)}; }

Log to_core(const Warn& warn) {
  return [warn](Level level, const std::string& message) {
    if (level != Level::kWarning) return;
    if (warn) return warn(message);
    static_cast<void>(std::fprintf(stderr, "shardkeep: %s\n", message.c_str()));
  };
}

std::shared_ptr<core::Group> to_core(Group* group) {
  return group == nullptr ? lone_group() : std::make_shared<UsersGroup>(*group);
}

std::string absolute_path(const std::string& path, std::string_view what) {
  if (path.empty() || path.find('\0') != std::string::npos)
    fail(Fault::kInvalid, "{} is empty, or has a null character", what);
  if (is_url(path))
    fail(Fault::kInvalid, "{} is a URL, which only the Python package and the program take", what);
  std::error_code error;
  const std::filesystem::path absolute = std::filesystem::absolute(path, error);
  if (error) fail(Fault::kIo, "cannot find {} from here: {}", quote(path), error.message());
  return absolute.string();
}

GuideOptions guide_options_for(const std::string& guide) {
  GuideOptions guide_options;
  if (!guide.empty()) guide_options.guide = read_guide(*posix_store(), guide);
  return guide_options;
}

}  // namespace shardkeep::v1
