// Where a conversion may write.
#pragma once

#include "open/formats.h"

namespace shardkeep {

// Fails if the output would replace or hide the source, share a folder with a checkpoint of another
// format, or take the place of something that is no file or folder. --force changes none of that.
void check_destination(const Conversion& conversion, const Format& format);

}  // namespace shardkeep
