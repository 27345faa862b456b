// Match finder, stage 1: builds hash chains. Each position links to the nearest earlier position with the same hash.
#pragma once
#include "text.cuh"

constexpr u32 kMatchThreads = 1024;
constexpr u32 kHashBits = 13;

constexpr u32 kHeads = 1 << kHashBits;

// A head holds a position in its low half, and its own byte offset in `head` in its high half. So one register is both
// the address and the value for an exchange, and the result shows which head it came from.
struct ChainSpace {
  u32 head[kHeads + kWarp];  // each lane has an extra dummy head, so that skipping an exchange needs no branch

  static DEVICE u32 entry(u32 index, u32 position) { return (index << 18) + position; }
  DEVICE u32 exchange(u32 entry) {
    return atomic_exchange(reinterpret_cast<u32*>(reinterpret_cast<u8*>(head) + (entry >> 16)), entry);
  }
};

// Fills `links` for the whole block. Every thread must call it. Position 0 ends every chain: it is a normal candidate,
// and links to itself.
//
// Only the atomic exchanges with the chain heads must happen in order. So all warps hash in parallel, then take turns
// to exchange, and then all store their links. The hardware may serve the lanes of one exchange in any order, so a link
// can point slightly forwards. The search skips such links.
DEVICE void link_chains(Text text, u32 hashed_bytes, ChainSpace& space, u16* links) {
  constexpr u32 kPerLane = 32, kPerTurn = kPerLane * kWarp, kWarps = kMatchThreads / kWarp;
  static_assert(kPerTurn + 16 <= kReadSlack, "the last turn hashes on past the end");
  u32 lane = lane_index();
  u64 mask = (u64(1) << 8 * hashed_bytes) - 1;

  for (u32 i = thread_index(); i < kHeads + kWarp; i += kMatchThreads) space.head[i] = space.entry(i, 0);
  barrier();

  for (u32 round = 0; round < text.length; round += kPerTurn * kWarps) {
    u32 turns = min(kWarps, divide_up(text.length - round, kPerTurn)), turn = 0;
    if (warp_index() < turns) {
      u32 first = round + warp_index() * kPerTurn + lane;
      u32 slot[kPerLane];
      UNROLL for (u32 i = 0; i < kPerLane; i++) {
        u64 bytes = text.from(first & -4).from(i * kWarp).load8(first % 4) & mask;
        u32 hash = (u32(bytes) * 2654435761u + u32(bytes >> 32) * 0x85EBCA77u) >> (32 - kHashBits);
        // In a run of one byte, all lanes would contend for one head and fill its chain. They link to their neighbours.
        bool repeats = shuffle_up(hash, 1) == hash && lane != 0;
        slot[i] = computed_here(space.entry(repeats ? kHeads + lane : hash, first + i * kWarp));
      }

      NO_UNROLL for (; turn < warp_index(); turn++) barrier_anywhere();
      UNROLL for (u32 i = 0; i < kPerLane; i++) {
        slot[i] = space.exchange(slot[i]);
        keep_in_step();
      }
      NO_UNROLL for (; turn < turns; turn++) barrier_anywhere();

      u32 neighbour = computed_here(first - 1);
      UNROLL for (u32 i = 0; i < kPerLane; i++) {
        (links + first)[i * kWarp] = slot[i] >= space.entry(kHeads, 0) ? neighbour + i * kWarp : slot[i];
      }
    }
    NO_UNROLL for (; turn < turns; turn++) barrier_anywhere();
  }
  barrier();
}
