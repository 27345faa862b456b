// The last stage of decoding: turn a list of sequences into bytes, with one thread for each byte.
//
// The output is made a tile at a time. A byte that is a literal, or copies from an earlier tile, is known at
// once. The others point at an earlier byte of their own tile, and follow those pointers, which double in
// reach each round. So the time is bounded however the matches depend on each other.
#pragma once
#include "batch.cuh"
#include "scan.cuh"

constexpr u32 kDecodeThreads = 512;

// Literals, then a match. It runs from its bit in SequenceStarts to the next one.
struct alignas(8) Sequence {
  i32 literal_shift;  // output position + this = position among the literals
  u16 last_literal;   // output positions after this one are the match
  u16 offset;
};

struct SequenceStarts {
  u32 bits[kMaxBlock / 32];

  DEVICE void clear(u32 length) {
    for (u32 i = thread_index(); i < divide_up(length, 32); i += kDecodeThreads) bits[i] = 0;
  }
  DEVICE void mark(u32 position) { atomic_or(&bits[position / 32], 1u << position % 32); }
};

struct ReplaySpace {
  static constexpr u32 kPerThread = 4, kTile = kPerThread * kDecodeThreads;
  u16 starts_before[kMaxBlock / 32];
  u16 cell[kTile];  // kKnown with a byte, or the index of an earlier cell
};

DEVICE void count_starts(const SequenceStarts& starts, u32 length, ReplaySpace& space, ScanSpace& scan) {
  constexpr u32 kWords = kMaxBlock / 32 / kDecodeThreads;
  u32 first = thread_index() * kWords, last = min(first + kWords, divide_up(length, 32)), count = 0;
  for (u32 i = first; i < last; i++) count += bit_count(starts.bits[i]);
  count = block_scan<Add, kDecodeThreads>(scan, count).before;
  for (u32 i = first; i < last; i++) {
    space.starts_before[i] = count;
    count += bit_count(starts.bits[i]);
  }
  barrier();
}

// The caller has checked the sequences: they are not empty, they cover exactly `length` bytes, their literals
// exist, and no offset is zero or reaches before the output.
DEVICE void replay(const Sequence* sequences, const SequenceStarts& starts, const u8* literals, u8* out, u32 length,
                   ReplaySpace& space, ScanSpace& scan) {
  constexpr u32 kKnown = 0x8000, kHopsPerRound = 2, kPerThread = ReplaySpace::kPerThread;
  count_starts(starts, length, space, scan);
  u32 up_to_my_lane = ~0u >> (31 - lane_index());

  for (u32 tile = 0; tile < length; tile += ReplaySpace::kTile) {
    u32 cell[kPerThread];
    Sequence mine[kPerThread];
    UNROLL for (u32 i = 0; i < kPerThread; i++) {
      u32 at = tile + i * kDecodeThreads + thread_index(), word = at / 32;
      u32 index = at < length ? space.starts_before[word] + bit_count(starts.bits[word] & up_to_my_lane) - 1 : 0;
      mine[i] = sequences[index];
    }
    UNROLL for (u32 i = 0; i < kPerThread; i++) {
      u32 at = tile + i * kDecodeThreads + thread_index();
      bool is_literal = at <= mine[i].last_literal;
      u32 source = is_literal ? at + mine[i].literal_shift : at - mine[i].offset;
      cell[i] = at < length ? source - tile : kKnown;
      if (at < length && (is_literal || source < tile)) cell[i] = kKnown | (is_literal ? literals : out)[source];
    }

    for (bool unknown = true; unknown;) {
      UNROLL for (u32 i = 0; i < kPerThread; i++) space.cell[i * kDecodeThreads + thread_index()] = cell[i];
      barrier();
      u32 all = kKnown;
      UNROLL for (u32 hop = 0; hop < kHopsPerRound; hop++) {
        UNROLL for (u32 i = 0; i < kPerThread; i++) {
          if (cell[i] < kKnown) cell[i] = space.cell[cell[i]];
        }
      }
      UNROLL for (u32 i = 0; i < kPerThread; i++) all &= cell[i];
      unknown = barrier_any(!all);
    }

    UNROLL for (u32 i = 0; i < kPerThread; i++) {
      u32 at = tile + i * kDecodeThreads + thread_index();
      if (at < length) out[at] = cell[i];
    }
    barrier();
  }
}
