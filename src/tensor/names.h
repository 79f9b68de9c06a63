// Names: the keys of a state, joined with "/".
#pragma once

#include <string>
#include <string_view>

namespace shardkeep {

// Makes a key usable as a part of a name. It escapes "/" and "%", and a leading "@", which is
// reserved for names that Shardkeep makes up.
std::string escape_key(std::string_view key);
std::string unescape_key(std::string_view part);

// "<parent>/<part>"; the part alone if there is no parent.
std::string name_below(std::string_view parent, std::string_view part);

// What comes before the first "/".
inline std::string_view top_level_key(std::string_view name) {
  return name.substr(0, name.find('/'));
}

// "<name>/@<rank>". No key of a state can give this.
std::string name_on_rank(std::string_view name, int rank);

}  // namespace shardkeep
