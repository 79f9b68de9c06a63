#include "store/relocate.h"

#include <algorithm>

#include "base/mutex.h"
#include "base/numbers.h"
#include "base/text.h"
#include "store/requests.h"
#include "store/upload.h"

namespace shardkeep {
namespace {

constexpr int64_t kCopiedPart = 64 * kMiB;

struct Member {
  std::string path;  // Empty, or with a leading slash.
  int64_t size = 0;
};

bool is_entry(const Member& member) {
  const std::string name = file_name_of(member.path);
  return name == "manifest.json" || name.starts_with("latest") || name.ends_with(".metadata") ||
         name.ends_with(".index.json");
}

void find_members(Client& client, const std::string& root, const std::string& path,
                  std::vector<Member>& members) {
  if (path.ends_with(kNoteEnding)) {
    return abort_noted_upload(client, root + path.substr(0, path.size() - kNoteEnding.size()));
  }
  if (const auto size = client.size_of(root + path)) return members.push_back({path, *size});
  const std::vector<std::string> names = client.list(root + path);
  Mutex mutex;
  request_each(root, names, [&](const std::string& name) {
    std::vector<Member> found;
    find_members(client, root, fmt::format("{}/{}", path, name), found);
    const MutexLock lock(mutex);
    members.insert(members.end(), found.begin(), found.end());
  });
}

void copy_object(const std::shared_ptr<Client>& client, const std::string& from,
                 const std::string& to, int64_t size) {
  if (size <= kCopiedPart || !client->has_parts(from)) {
    if (client->copy(from, to)) return;
    fail(Fault::kNotFound, "cannot rename {}: it has gone", quote(from));
  }
  const int64_t part = part_size_for(size, kCopiedPart);
  NotedUpload upload(client, to, to, ceil_div(size, part));
  for_each_request(to, ceil_div(size, part), [&](int64_t index) {
    upload.copy(index, from, index * part, std::min(part, size - (index * part)));
  });
  upload.finish(size);
}

}  // namespace

bool relocate(const std::shared_ptr<Client>& client, const std::string& from,
              const std::string& to) {
  std::vector<Member> members;
  find_members(*client, from, "", members);
  const auto others = std::ranges::partition(members, is_entry);
  const std::span<const Member> entries(members.begin(), others.begin());
  const std::span<const Member> data(others.begin(), others.end());
  for (const std::span<const Member> group : {data, entries}) {
    request_each(to, group, [&](const Member& member) {
      copy_object(client, from + member.path, to + member.path, member.size);
    });
  }
  for (const std::span<const Member> group : {entries, data}) {
    request_each(from, group, [&](const Member& member) { client->remove(from + member.path); });
  }
  return !members.empty();
}

}  // namespace shardkeep
