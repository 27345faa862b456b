// Match finder, stage 1: link every position to the nearest earlier one whose next bytes hash alike.
#pragma once
#include "text.cuh"

constexpr u32 kMatchThreads = 1024;
constexpr u32 kHashBits = 13;

constexpr u32 kHeads = 1 << kHashBits;

struct ChainSpace {
  u32 head[kHeads + kWarp];  // each lane has a spare one, so that skipping an exchange needs no branch
};

// Position 0 ends every chain: it is a candidate like any other, and links to itself.
//
// Only the exchanges with the heads must happen in order. So all warps hash at once, then take turns to
// exchange, then all store their links. The lanes of one exchange may be served in any order, so a link can
// point a little forwards; the search steps over those.
DEVICE void link_chains(Text text, u32 hashed_bytes, ChainSpace& space, u16* links) {
  constexpr u32 kPerLane = 32, kPerTurn = kPerLane * kWarp, kWarps = kMatchThreads / kWarp;
  static_assert(kPerTurn + 16 <= kReadSlack, "the last turn hashes on past the end");
  u64 mask = (u64(1) << 8 * hashed_bytes) - 1;

  for (u32 i = thread_index(); i < kHeads; i += kMatchThreads) space.head[i] = 0;
  barrier();

  for (u32 round = 0; round < text.length; round += kPerTurn * kWarps) {
    u32 turns = min(kWarps, divide_up(text.length - round, kPerTurn)), turn = 0;
    if (warp_index() < turns) {
      u32 first = round + warp_index() * kPerTurn + lane_index(), in_run = 0;
      Text mine{text.words + first / 4, 0};
      u32 slot[kPerLane];
      UNROLL for (u32 i = 0; i < kPerLane; i++) {
        u64 bytes = mine.load8(i * kWarp + first % 4) & mask;
        u32 hash = (u32(bytes) * 2654435761u + u32(bytes >> 32) * 0x85EBCA77u) >> (32 - kHashBits);
        // A run of one byte would queue its lanes on one head, and fill the chain with itself.
        bool repeats = shuffle_up(hash, 1) == hash && lane_index() != 0;
        in_run |= u32(repeats) << i;
        slot[i] = repeats ? kHeads + lane_index() : hash;
      }

      NO_UNROLL for (; turn < warp_index(); turn++) barrier_anywhere();
      UNROLL for (u32 i = 0; i < kPerLane; i++) {
        slot[i] = atomic_exchange(&space.head[slot[i]], first + i * kWarp);
        keep_in_step();
      }
      NO_UNROLL for (; turn < turns; turn++) barrier_anywhere();

      UNROLL for (u32 i = 0; i < kPerLane; i++)(links + first)[i * kWarp] =
          in_run >> i & 1 ? first + i * kWarp - 1 : slot[i];
    }
    NO_UNROLL for (; turn < turns; turn++) barrier_anywhere();
  }
  barrier();
}
