// Parcels that may be in a device's memory, which pass through the host's a bounded part at a time.
#pragma once

#include "comm/collectives.h"

namespace shardkeep {

// As Group::exchange, for parcels to one rank and from one rank. Those must call this too.
void exchange_anywhere(Group& group, Device* device, std::span<const PeerBuffer> sent,
                       std::span<const PeerBuffer> received, const Phase& phase);

// Of their bytes.
uint64_t digest_anywhere(Device* device, std::span<const PeerBuffer> peer_buffers);

}  // namespace shardkeep
