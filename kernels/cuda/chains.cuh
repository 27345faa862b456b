// Match finder, stage 1: link every position to the nearest earlier one whose next bytes hash alike.
#pragma once
#include "text.cuh"

constexpr u32 kMatchThreads = 1024;
constexpr u32 kHashBits = 13;

struct ChainSpace {
  u32 head[1 << kHashBits];
};

// Position 0 ends every chain: it is a candidate like any other, and links to itself.
//
// Only the exchanges with the heads must happen in order. So all warps hash at once, then take turns to
// exchange, then all store their links. The lanes of one exchange may be served in any order, so a link can
// point a little forwards; the search steps over those.
DEVICE void link_chains(Text text, u32 hashed_bytes, ChainSpace& space, u16* links) {
  constexpr u32 kPerLane = 16, kPerTurn = kPerLane * kWarp, kWarps = kMatchThreads / kWarp;
  constexpr u32 kInRun = ~0u;
  u32 high_mask = (1u << 8 * (hashed_bytes - 4)) - 1;

  for (u32 i = thread_index(); i < 1 << kHashBits; i += kMatchThreads) space.head[i] = 0;
  barrier();

  for (u32 round = 0; round < text.length; round += kPerTurn * kWarps) {
    u32 first = round + warp_index() * kPerTurn + lane_index();
    u32 slot[kPerLane];
    UNROLL for (u32 i = 0; i < kPerLane; i++) {
      u64 bytes = text.load8(min(first + i * kWarp, text.length));
      u32 hash = (u32(bytes) * 2654435761u + (u32(bytes >> 32) & high_mask) * 0x85EBCA77u) >> (32 - kHashBits);
      // A run of one byte would queue its lanes on one head, and fill the chain with itself.
      bool in_run = shuffle_up(hash, 1) == hash && lane_index() != 0;
      slot[i] = in_run || first + i * kWarp >= text.length ? kInRun : hash;
    }

    u32 turns = min(kWarps, divide_up(text.length - round, kPerTurn));
    NO_UNROLL for (u32 turn = 0; turn < turns; turn++) {
      if (turn == warp_index()) {
        UNROLL for (u32 i = 0; i < kPerLane; i++) {
          if (slot[i] != kInRun) slot[i] = atomic_exchange(&space.head[slot[i]], first + i * kWarp);
          warp_barrier();
        }
      }
      barrier();
    }

    UNROLL for (u32 i = 0; i < kPerLane; i++) {
      u32 at = first + i * kWarp;
      links[at] = slot[i] == kInRun ? at - 1 : slot[i];
    }
  }
  barrier();
}
