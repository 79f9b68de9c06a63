// Finishes checking the CRCs of a foreign checkpoint that the ranks have each read a part of.
#pragma once

#include "comm/collectives.h"
#include "engine/crc_verifier.h"

namespace shardkeep {

// Collective. Every CRC range that any rank has read from is checked by at least one, so however
// many ranks there are, the job reads it only about twice.
void check_crcs_together(const Sources& verified, Group& group, const IoOptions& io,
                         const Phase& phase);

}  // namespace shardkeep
