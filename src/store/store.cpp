#include "store/store.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"
#include "store/url.h"

namespace shardkeep {
namespace {

std::string_view without_trailing_slashes(std::string_view path) {
  while (path.size() > 1 && path.back() == '/') path.remove_suffix(1);
  return path;
}

}  // namespace

std::string join_path(std::string_view folder, std::string_view name) {
  return fmt::format("{}{}{}", folder, folder.empty() || folder.back() == '/' ? "" : "/", name);
}

std::string parent_of(std::string_view path) {
  if (is_url(path)) return normal_url(join_path(path, ".."));
  path = without_trailing_slashes(path);
  const std::string name = file_name_of(path);
  if (name == "." || name == "..") return join_path(path, "..");
  const size_t slash = path.rfind('/');
  if (slash == std::string_view::npos) return ".";
  return std::string(without_trailing_slashes(path.substr(0, slash + 1)));
}

std::string file_name_of(std::string_view path) {
  path = without_trailing_slashes(path);
  return std::string(path.substr(path.rfind('/') + 1));
}

std::string read_text(const ReadFile& file, int64_t offset, int64_t size) {
  std::string text(static_cast<size_t>(size), '\0');
  file.read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

std::string read_text(Store& store, const std::string& path, int64_t most) {
  const auto file = store.open(path);
  if (file->size() > most) {
    fail(Fault::kDamaged, "{} has {}, and the limit for such a file is {}", quote(path),
         format_bytes(file->size()), format_bytes(most));
  }
  return read_text(*file, 0, file->size());
}

void write_text(Store& store, const std::string& path, std::string_view text, Sync sync) {
  const auto file = store.create(path, std::ssize(text), FileUse::kSmall);
  file->write(0, std::as_bytes(std::span(text)));
  if (sync == Sync::kYes) file->finish();
}

bool Store::place(const std::string& path, std::string_view text, const PlaceOptions& how) {
  try {
    write_text(*this, how.temporary, text, how.sync);
    if (how.last_check) how.last_check();
    if (rename(how.temporary, path, how.replace)) return true;
  } catch (const Error&) {
    ignore_errors([&] { remove(how.temporary); });
    throw;
  }
  ignore_errors([&] { remove(how.temporary); });
  return false;
}

int64_t Store::append(const std::string& path, std::string_view text) {
  std::string whole;
  passes([&] { whole = read_text(*this, path); });
  whole += text;
  place(path, whole, {path + ".draft", Sync::kNo, Replace::kYes});
  return std::ssize(whole);
}

std::unique_ptr<Lock> lock_within(Store& store, const std::string& path, Locking how,
                                  double seconds) {
  std::unique_ptr<Lock> lock;
  retry_for(Seconds(seconds), [&] { return (lock = store.try_lock(path, how)) != nullptr; });
  return lock;
}

void make_folders(Store& store, const std::string& path) {
  if (const auto status = store.status(path)) {
    if (status->is_dangling) fail(Fault::kNotFound, "{} is a link to nothing", quote(path));
    if (!status->is_folder) fail(Fault::kInvalid, "{} is a file, not a folder", quote(path));
    return;
  }
  const std::string parent = parent_of(path);
  if (parent.size() < path.size()) make_folders(store, parent);
  store.make_folder(path);
  store.sync_folder(parent);
}

}  // namespace shardkeep
