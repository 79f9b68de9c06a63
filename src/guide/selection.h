// Chooses and renames the entries of a catalog, as a person asks with --only and --rename.
#pragma once

#include "tensor/catalog.h"

namespace shardkeep {

// Without "*", the first `from` in a name that is whole words between "/" and "." becomes `to`.
// With it, `from` is a pattern for the whole name, and each "*" of `to` is what one of its matched.
struct Rename {
  std::string from;
  std::string to;

  // Parses "OLD=NEW".
  static Rename parse(std::string_view text);
  // Returns nothing if it does not apply.
  std::optional<std::string> apply(const std::string& name) const;
};

struct Selection {
  // Names that match one of these, or lie below a name that does. "*" matches "/" too.
  // A glob that starts with "!" leaves such names out. If all do, every other name is chosen.
  std::vector<std::string> only;
  // Applied in turn, after `only`. One whose `from` is a top-level key changes only that.
  std::vector<Rename> renames;

  bool is_empty() const { return only.empty() && renames.empty(); }
  // A glob or a rule that matches nothing is an error, and so are two names that become one.
  // `source` is for messages. `absent` are names that the catalog lacks, and that may be left out.
  Catalog apply(const Catalog& catalog, std::string_view source,
                const std::vector<std::string>& absent = {}) const;
  // Whether `only` asks for this stored name.
  bool chooses(const std::string& name) const;
  // Whether `only` asks for what would have this name after the renames.
  bool wants(const std::string& name) const;
};

// The catalog with the top-level key `from` spelled `to`.
Catalog respelled(const Catalog& catalog, std::string_view from, std::string_view to);

}  // namespace shardkeep
