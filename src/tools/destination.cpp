#include "tools/destination.h"

#include <set>

#include "base/text.h"
#include "export/atomic_output.h"
#include "formats/common/search.h"
#include "formats/hf/folder.h"
#include "native/names.h"

namespace shardkeep {
namespace {

bool lies_below(const std::string& path, const std::string& folder) {
  return path != folder && path.starts_with(join_path(folder, ""));
}

bool is_folder_at(Store& store, const std::string& path) {
  return store.status(path).value_or(FileStatus()).is_folder;
}

// All paths here have their links resolved.
class SourceGuard {
 public:
  SourceGuard(const Conversion& conversion, const Checkpoint& source)
      : conversion_(conversion),
        store_(*conversion.store),
        source_(source),
        target_(store_.canonical(conversion.path)),
        origin_(store_.canonical(source_.path)) {
    // A file replaces the link that has its name, and not what that leads to.
    const std::string name = file_name_of(conversion.path);
    entry_ = name == "." || name == ".." || name.empty()
                 ? target_
                 : join_path(store_.canonical(parent_of(conversion.path)), name);
  }

  void check(const Format& format) const {
    if (store_.status(target_)) check_not_over(format);
    for (const std::string& folder : source_folders()) {
      for (const std::string& path : {target_, entry_}) {
        if (!lies_below(path, folder) || is_beside_steps(path, folder)) continue;
        fail(Fault::kInvalid,
             "{} is inside the source, and could change what {} opens as; convert to another place",
             quote(conversion_.path), quote(folder));
      }
    }
    const std::string file = file_name_of(source_.path);
    if (hf::naming_of(file) != nullptr && hf::naming_of(file_name_of(entry_)) != nullptr &&
        parent_of(entry_) == store_.canonical(parent_of(source_.path))) {
      fail(Fault::kInvalid,
           "{} would be a second set of weights beside the source, {}; convert to another place",
           quote(conversion_.path), quote(file));
    }
  }

 private:
  void check_not_over(const Format& format) const {
    std::set<std::string> given = {source_.path};
    // The native writer has a message of its own for a run.
    if (!source_.given_path.empty() &&
        (source_.format != "shardkeep" || format.name != "shardkeep"))
      given.insert(source_.given_path);
    for (const Source& file : source_.sources.files) {
      if (file.is_file()) given.insert({file.path, parent_of(file.path)});
    }
    // An index or a config need not be among the sources. A native step has no links.
    for (const std::string& name :
         source_.format == "shardkeep" ? std::vector<std::string>() : store_.list(source_.path))
      given.insert(join_path(source_.path, name));
    std::set<std::string> parts;
    bool is_over = format.nests && lies_below(origin_, target_);
    for (const std::string& path : given) {
      const std::string& real = *parts.insert(store_.canonical(path)).first;
      is_over =
          is_over || real == target_ || (parent_of(real) == target_ && !is_folder_at(store_, real));
    }
    // The source may lead through a link in the destination, which --force would replace.
    for (const std::string& name : is_over ? std::vector<std::string>() : store_.list(target_)) {
      const std::string path = join_path(target_, name);
      const FileStatus status = store_.status(path).value_or(FileStatus());
      if (!status.is_link || status.is_dangling) continue;
      const std::string real = store_.canonical(path);
      const bool is_replaced = !status.is_folder || format.nests;
      is_over = is_over || (is_replaced && (parts.contains(real) || lies_below(origin_, real)));
    }
    if (!is_over) return;
    fail(Fault::kInvalid, "{} is the source, a file of it or its folder; convert to another place",
         quote(conversion_.path));
  }

  // The folders whose content decides what the source opens as.
  std::set<std::string> source_folders() const {
    std::set<std::string> folders;
    if (is_folder_at(store_, origin_)) folders.insert(origin_);
    const std::string& given = source_.given_path;
    if (!given.empty() && given != source_.path)
      folders.insert(store_.canonical(is_folder_at(store_, given) ? given : parent_of(given)));
    return folders;
  }

  // A run of Shardkeep's is recognized by its own names alone, so an export may lie in its folder.
  bool is_beside_steps(const std::string& path, const std::string& folder) const {
    if (source_.format != "shardkeep" || folder == origin_) return false;
    const std::string below = path.substr(join_path(folder, "").size());
    const std::string name = below.substr(0, below.find('/'));
    const bool is_runs = name.find("step-") != std::string::npos || name.starts_with('.') ||
                         name.find(".json") != std::string::npos || is_latest_name(name) ||
                         native::FileName::parse(name);
    return !is_runs && store_.status(join_path(folder, file_name_of(source_.path))) &&
           native::parse_step_folder_name(file_name_of(source_.path));
  }

  const Conversion& conversion_;
  Store& store_;
  const Checkpoint& source_;
  std::string target_;
  std::string origin_;
  std::string entry_;
};

// Formats are tried in order, so one of the two checkpoints would hide the other.
void check_no_other_format(const Conversion& conversion, const Format& wanted) {
  const auto status = conversion.store->status(conversion.store->canonical(conversion.path));
  if (!status || !status->is_folder) return;
  // A universal folder would take the place of the tag that DeepSpeed saved.
  const bool has_tag = conversion.store->status(join_path(conversion.path, "latest")).has_value();
  for (const Format& format : formats()) {
    if (format.open == wanted.open && &format < &wanted && !has_tag) continue;
    bool is_there = true;  // A damaged one counts too.
    passes([&] { is_there = format.open(conversion.store, conversion.path, *status).has_value(); });
    if (!is_there) continue;
    if (&format == &wanted) return;
    fail(Fault::kInvalid,
         "{} holds a checkpoint of another format ({}), which --force does not replace; convert to "
         "another place",
         quote(conversion.path), format.name);
  }
}

}  // namespace

void check_destination(const Conversion& conversion, const Format& format) {
  Store& store = *conversion.store;
  refuse_special_file(store, conversion.path);
  // These would be opened, to tell what the folder holds. A writer checks all that it replaces.
  for (const std::string& name : store.list(conversion.path)) {
    const std::string path = join_path(conversion.path, name);
    if ((name == native::kManifestName || hf::naming_of(name) != nullptr) &&
        store.status(path).value_or(FileStatus()).is_special)
      refuse_special_file(store, path);
  }
  SourceGuard(conversion, *conversion.source).check(format);
  for (const auto& ingredient : conversion.source->ingredients)
    SourceGuard(conversion, *ingredient).check(format);
  check_no_other_format(conversion, format);
}

}  // namespace shardkeep
