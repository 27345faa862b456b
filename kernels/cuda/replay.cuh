// The last stage of decoding, which turns a list of sequences into bytes. One thread computes each output byte.
//
// The output is produced one tile at a time. A byte is known at once if it is a literal, or copies from an earlier
// tile. Every other byte points to an earlier byte of the same tile, and those pointers are resolved by pointer
// doubling. So the time is bounded, however the matches depend on each other.
#pragma once
#include "batch.cuh"
#include "scan.cuh"

// A Sequence is literals followed by a match. It covers the output from its bit in SequenceStarts up to the next bit.
struct alignas(8) Sequence {
  i32 literal_shift;  // output position + this = position among the literals
  u16 last_literal;   // output positions after this one are the match
  u16 offset;
};

// Range is a range of output positions.
struct Range {
  u32 begin, end;

  DEVICE u32 first_word() const { return begin / 32; }
  DEVICE u32 end_word() const { return divide_up(end, 32); }
};

// SequenceStarts has one bit for each output position, which is set where a sequence starts.
struct SequenceStarts {
  u32 bits[kMaxBlock / 32];

  template <u32 Threads>
  DEVICE void clear(Range range) {
    for (u32 i = range.first_word() + thread_index(); i < range.end_word(); i += Threads) bits[i] = 0;
  }
  DEVICE void mark(u32 position) { atomic_or(&bits[position / 32], 1u << position % 32); }
};

struct ReplaySpace {
  static constexpr u32 kTile = 2048;
  u16 starts_before[kMaxBlock / 32];
  u16 cell[kTile];  // kKnown with a byte, or the index of an earlier cell
};

template <u32 Threads>
DEVICE void count_starts(const SequenceStarts& starts, Range range, ReplaySpace& space, ScanSpace& scan) {
  u32 words = divide_up(range.end_word() - range.first_word(), Threads);
  u32 first = range.first_word() + thread_index() * words, last = min(first + words, range.end_word()), count = 0;
  NO_UNROLL for (u32 i = first; i < last; i++) count += bit_count(starts.bits[i]);
  count = block_scan<Add, Threads>(scan, count).before;
  NO_UNROLL for (u32 i = first; i < last; i++) {
    space.starts_before[i] = count;
    count += bit_count(starts.bits[i]);
  }
  team_barrier<Threads>();
}

// Writes `range` of the output. The output before the range must be complete. The caller must have checked that no
// sequence is empty, that together they cover exactly the range, that their literals exist, and that no offset is zero
// or reaches before the start of the output.
//
// The literals may be stored in the output buffer itself, provided that none is stored before its destination.
//
// Each of the first `Threads` threads must call it. It ends in a barrier among them.
template <u32 Threads>
DEVICE void replay(const Sequence* sequences, const SequenceStarts& starts, const u8* literals, u8* out, Range range,
                   ReplaySpace& space, ScanSpace& scan) {
  constexpr u32 kKnown = 0x8000, kHopsPerRound = 2, kPerThread = ReplaySpace::kTile / Threads;
  if (range.begin == range.end) return team_barrier<Threads>();
  count_starts<Threads>(starts, range, space, scan);

  for (u32 tile = range.first_word() * 32; tile < range.end; tile += ReplaySpace::kTile) {
    // Nothing here branches, so that all of a thread's loads are in flight together. A thread that is outside the range
    // repeats the work of the nearest position inside it.
    u32 cell[kPerThread], complete = max(tile, range.begin);
    UNROLL for (u32 i = 0; i < kPerThread; i++) {
      u32 at = min(max(tile + i * Threads + thread_index(), range.begin), range.end - 1), word = at / 32;
      Sequence mine = sequences[space.starts_before[word] + bit_count(starts.bits[word] << (31 - at % 32)) - 1];
      bool is_literal = at <= mine.last_literal;
      u32 source = is_literal ? at + mine.literal_shift : at - mine.offset;
      u32 byte = (is_literal ? literals : out)[source];
      cell[i] = is_literal || source < complete ? kKnown | byte : source - tile;
    }

    for (bool unknown = true; unknown;) {
      UNROLL for (u32 i = 0; i < kPerThread; i++) space.cell[i * Threads + thread_index()] = cell[i];
      team_barrier<Threads>();
      u32 all = kKnown;
      UNROLL for (u32 hop = 0; hop < kHopsPerRound; hop++) {
        UNROLL for (u32 i = 0; i < kPerThread; i++) {
          if (cell[i] < kKnown) cell[i] = space.cell[cell[i]];
        }
      }
      UNROLL for (u32 i = 0; i < kPerThread; i++) all &= cell[i];
      unknown = team_barrier_any<Threads>(!all);
    }

    UNROLL for (u32 i = 0; i < kPerThread; i++) {
      u32 at = tile + i * Threads + thread_index();
      if (at - range.begin < range.end - range.begin) out[at] = cell[i];
    }
    team_barrier<Threads>();
  }
}

// Returns false for a job of another codec, or one that has already failed. Every thread must call it.
DEVICE bool should_decode(const Job& job, Codec codec) {
  return !barrier_any(job.status != kDone || job.codec != codec);
}
