// Exchanges bytes that may be in a device's memory. They pass through a bounded buffer on the host.
#pragma once

#include "comm/collectives.h"

namespace shardkeep {

// As Group::exchange, for buffers to one rank and from one rank. Those must call this too.
void exchange_anywhere(Group& group, Device* device, std::span<const PeerBuffer> sent,
                       std::span<const PeerBuffer> received, const Phase& phase);

// A digest of the bytes in the buffers.
uint64_t digest_anywhere(Device* device, std::span<const PeerBuffer> peer_buffers);

}  // namespace shardkeep
