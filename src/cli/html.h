// The parts that the page of `inspect --html` is made of.
#pragma once

#include <string>
#include <string_view>

#include "tools/layout.h"

namespace shardkeep::cli {

// Printable, and with no meaning in an element or in an attribute's value.
std::string as_html(std::string_view text);

// Neighbours differ strongly.
std::string color_of(size_t number);

// An SVG picture of the pieces, each in its keeper's color, and what it leaves out.
std::string picture_of(const CutPattern& pattern, std::span<const Owner> owners);

}  // namespace shardkeep::cli
