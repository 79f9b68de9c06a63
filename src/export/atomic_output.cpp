#include "export/atomic_output.h"

#include "base/text.h"
#include "engine/scratch.h"
#include "export/resumable_writer.h"

namespace shardkeep {
namespace {

[[noreturn]] void refuse_existing(const std::string& path) {
  fail(Fault::kInvalid, "{} exists; pass --force to replace it", quote(path));
}

void move_to_destination(const Conversion& conversion, const std::string& from, Replace replace) {
  refuse_special_file(*conversion.store, conversion.path);
  if (!conversion.store->rename(from, conversion.path, replace)) refuse_existing(conversion.path);
  conversion.store->sync_folder(parent_of(conversion.path));
}

std::vector<std::string> top_names_of(const std::vector<Output>& files) {
  std::vector<std::string> names;
  for (const Output& file : files) {
    std::string top = file.name.substr(0, file.name.find('/'));
    if (std::ranges::count(names, top) == 0) names.push_back(std::move(top));
  }
  return names;
}

// For what --force is about to remove.
void refuse_special_files_in(Store& store, const std::string& path) {
  const FileStatus status = store.status(path).value_or(FileStatus());
  if (status.is_special) refuse_special_file(store, path);
  if (!status.is_folder || status.is_link || is_url(path)) return;
  for (const std::string& name : store.list(path))
    refuse_special_files_in(store, join_path(path, name));
}

void move_into_destination(const Conversion& conversion, StagingDir& staging,
                           const std::vector<std::string>& names,
                           std::initializer_list<const FolderOutput::Picker*> doomed) {
  Store& store = *conversion.store;
  const std::string& path = conversion.path;
  staging.begin_moving(names);
  for (const FolderOutput::Picker* picks : doomed) {
    if (conversion.replace == Replace::kNo) break;
    for (const std::string& name : store.list(path)) {
      if ((*picks)(name)) store.remove(join_path(path, name));
    }
    store.sync_folder(path);
  }
  for (const std::string& name : names) {
    if (&name == &names.back()) store.sync_folder(path);
    const std::string from = join_path(staging.staged_output(), name);
    const std::string to = join_path(path, name);
    if (store.status(from).value_or(FileStatus()).is_folder &&
        conversion.replace == Replace::kYes && store.status(to))
      store.rename(to, join_path(staging.path(), "replaced-" + random_word()), Replace::kNo);
    if (!store.rename(from, to, conversion.replace)) refuse_existing(to);
  }
  store.sync_folder(path);
}

}  // namespace

void refuse_special_file(Store& store, const std::string& path) {
  const FileStatus status = store.status(path).value_or(FileStatus());
  // Such as /dev/stdout, which leads to a plain file if that is where the output goes.
  const auto is_systems_link = [&] {
    const std::string folder = store.canonical(parent_of(path));
    return !status.is_folder && (folder == "/dev" || folder.starts_with("/proc/"));
  };
  if (status.is_special || (status.is_link && is_systems_link())) {
    fail(Fault::kInvalid,
         "{} is a device, a pipe or a socket, which --force does not replace; convert to another "
         "place",
         quote(path));
  }
  if (status.is_dangling) {
    fail(Fault::kInvalid, "{} is a link to nothing; mount or make what it leads to, or remove it",
         quote(path));
  }
}

void check_file_destination(const Conversion& conversion) {
  if (!conversion.rendezvous->leads()) return;
  const auto existing = conversion.store->status(conversion.path);
  if (conversion.path.ends_with('/') || (existing && existing->is_folder)) {
    fail(Fault::kInvalid, "{} is a folder; give the name of a file", quote(conversion.path));
  }
  if (existing && conversion.replace == Replace::kNo) refuse_existing(conversion.path);
}

void write_whole_file(const Conversion& conversion, Output file) {
  constexpr std::string_view kName = "file";
  conversion.announce(file.size);
  file.name = kName;
  file.is_alone = true;
  WriteJob job;
  job.outputs.push_back(std::move(file));
  job.publish = [&](const StagingDir& staging, const auto&) {
    move_to_destination(conversion, join_path(staging.staged_output(), kName), conversion.replace);
  };
  write_resumably(conversion, job);
}

FolderOutput::FolderOutput(const Conversion& conversion) : conversion_(conversion) {
  if (!conversion.rendezvous->leads()) return;
  Store& store = *conversion.store;
  const auto existing = store.status(store.canonical(conversion.path));
  if (!existing) return;
  exists_ = true;
  if (!existing->is_folder)
    fail(Fault::kInvalid, "{} is a file, not a folder", quote(conversion.path));
  StagingDir::undo_moving(conversion);
  const auto is_staging = [](const std::string& name) { return name.starts_with(kScratchPrefix); };
  if (conversion.replace == Replace::kNo &&
      !std::ranges::all_of(store.list(conversion.path), is_staging)) {
    fail(Fault::kInvalid,
         "{} exists and is not empty; pass --force to replace the checkpoint in it, and keep its "
         "other files",
         quote(conversion.path));
  }
}

void FolderOutput::add(Output file) { files_.emplace_back(std::move(file)).is_alone = true; }

void FolderOutput::add(const std::string& name, std::string_view text) {
  files_.push_back(text_file(name, std::string(text)));
}

void FolderOutput::add(const std::vector<Output>& files) {
  files_.insert(files_.end(), files.begin(), files.end());
}

void FolderOutput::publish(const Picker& is_entry, const Picker& is_data) {
  if (exists_) {
    const std::vector<std::string> names = top_names_of(files_);
    for (const std::string& name : conversion_.store->list(conversion_.path)) {
      if (is_entry(name) || is_data(name) || std::ranges::count(names, name) > 0)
        refuse_special_files_in(*conversion_.store, join_path(conversion_.path, name));
    }
  }
  int64_t bytes = 0;
  for (const Output& file : files_) bytes += file.size;
  conversion_.announce(bytes);
  WriteJob job{std::move(files_), exists_};
  job.publish = [&](StagingDir& staging, const auto&) {
    if (!exists_) return move_to_destination(conversion_, staging.staged_output(), Replace::kNo);
    move_into_destination(conversion_, staging, top_names_of(job.outputs), {&is_entry, &is_data});
  };
  write_resumably(conversion_, job);
}

}  // namespace shardkeep
