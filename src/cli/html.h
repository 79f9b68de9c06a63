// The parts that the page of `inspect --html` is made of.
#pragma once

#include <string>
#include <string_view>

#include "tools/layout.h"

namespace shardkeep::cli {

// Makes text printable, and escapes it for an element or an attribute's value.
std::string as_html(std::string_view text);

// Returns a CSS color. Consecutive numbers get very different ones.
std::string color_of(size_t number);

// An SVG picture of the pieces, each in its owner's color, and what it leaves out.
std::string picture_of(const CutPattern& pattern, std::span<const Owner> owners);

}  // namespace shardkeep::cli
