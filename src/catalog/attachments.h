// The small files that are stored with a model. In a native checkpoint each is a tensor of bytes
// under a reserved name. In an open one, the model's entries refer to them.
#pragma once

#include "engine/source.h"
#include "tensor/catalog.h"

namespace shardkeep {

// `prefix` is what the names of the model's tensors begin with, as "model/" or "model/teacher.".
std::string attachment_name(std::string_view prefix, std::string_view file);

// Takes the entries with such names out, and gives them to the entries that they are for.
void take_attachments(std::vector<Entry>& entries);

// The inverse.
void list_attachments(std::vector<Entry>& entries);

// Reads and verifies one of them.
std::string read_attachment(const Sources& sources, const std::string& file, const Item& item);

}  // namespace shardkeep
