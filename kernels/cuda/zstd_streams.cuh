// Decodes the Huffman-coded literals of a Zstandard block with all threads of the team.
//
// A stream does not say where its codes start. But a decoder that starts at a wrong bit nearly always falls into step
// after a few codes. So each thread takes a stripe of the bits, guesses its first code by starting a little earlier,
// and counts its codes. It repeats that until its start is where the thread before it ended. The first thread's start
// is certain, and each round makes at least one more certain, so the worst case is no slower than one serial pass. A
// prefix sum of the counts then tells each thread where its literals go.
//
// Streams are read backwards, from their highest bit.
#pragma once
#include "zstd_rounds.cuh"
#include "zstd_tables.cuh"

struct StreamsSpace {
  u32 ended_at[kRoundThreads];
  ScanSpace scan;
};

// Calls each(symbol) for the codes that start from `bit` down to just above `stop`, and returns the next code's start.
// It may read the 64 bits below `stop`. The frame's headers always fill those before a stream.
template <class Each>
DEVICE u32 walk_codes(Bits stream, const HuffmanTable& table, u32 bit, u32 stop, Each each) {
  constexpr u32 kPerLoad = 64 / kZstdMaxCodeLength;
  u32 shift = 32 - table.log;
  NO_UNROLL while (bit > stop) {
    u64 ahead = stream.peek64(bit - 64);
    UNROLL for (u32 i = 0; i < kPerLoad; i++) {
      u32 cell = table.cells[u32(ahead >> 32) >> shift];
      ahead <<= cell >> 8;
      if (bit > stop) each(u8(cell)), bit -= cell >> 8;
    }
  }
  return bit;
}

// RunWriter writes a run of bytes of known length, and uses whole words where the run covers them.
class RunWriter {
 public:
  DEVICE RunWriter(u8* start, u32 length)
      : base_(start - reinterpret_cast<u64>(start) % 4),
        at_(start - base_),
        words_start_(at_ ? 4 : 0),
        words_end_((at_ + length) / 4 * 4) {}

  DEVICE void put(u8 byte) {
    word_ = word_ >> 8 | u32(byte) << 24;
    if (at_ < words_start_ || at_ >= words_end_) {
      base_[at_] = byte;
    } else if (at_ % 4 == 3) {
      reinterpret_cast<u32*>(base_)[at_ / 4] = word_;
    }
    at_++;
  }

 private:
  u8* base_;
  u32 at_, words_start_, words_end_, word_ = 0;
};

// Decodes one or four streams into exactly `count` literals, and returns whether all are valid. The whole team must
// call it. It ends in a barrier.
DEVICE bool read_huffman_streams(Bits stream, u32 at, u32 end, u32 streams, const HuffmanTable& table,
                                 StreamsSpace& space, u8* out, u32 count) {
  constexpr u32 kLeadInCodes = 12;
  u32 me = thread_index(), threads = kRoundThreads / streams, mine = me / threads, nth = me % threads;
  u32 per_stream = divide_up(count, streams), my_at = at + 2 * (streams - 1), my_end = end;
  if (my_at > end || per_stream * (streams - 1) > count) return false;
  for (u32 s = 0; s + 1 < streams; s++) {
    u32 size = stream.peek(8 * (at + 2 * s), 16);
    if (s < mine) my_at += size;
    if (s == mine) my_end = my_at + size;
  }
  u32 top = my_end <= end ? last_bit(stream, my_at, my_end) : 0, bottom = 8 * my_at;
  if (team_barrier_any<kRoundThreads>(top == 0)) return false;

  // Codes of a single length never fall into step. Distances are multiples of that length, so the guess is right
  // anyway.
  u32 stripe = divide_up(top - bottom, threads * table.log) * table.log;
  u32 stripe_top = max(saturating_sub(top, nth * stripe), bottom),
      stop = max(saturating_sub(stripe_top, stripe), bottom);
  u32 start = walk_codes(stream, table, min(stripe_top + kLeadInCodes * table.log, top), stripe_top, [](u8) {});

  u32 codes, ended_at;
  bool moved = true;
  NO_UNROLL do {
    if (moved) {
      codes = 0;
      space.ended_at[me] = ended_at = walk_codes(stream, table, start, stop, [&](u8) { codes++; });
    }
    team_barrier<kRoundThreads>();
    u32 certain = nth ? space.ended_at[me - 1] : top;
    moved = certain != start, start = certain;
  }
  while (team_barrier_any<kRoundThreads>(moved))
    ;

  Scanned position = block_scan<Add, kRoundThreads>(space.scan, codes);
  bool damaged = position.total != count || (nth == 0 && position.before != mine * per_stream) ||
                 (nth == threads - 1 && ended_at != bottom);
  if (team_barrier_any<kRoundThreads>(damaged)) return false;
  RunWriter writer(out + position.before, codes);
  walk_codes(stream, table, start, stop, [&](u8 symbol) { writer.put(symbol); });
  team_barrier<kRoundThreads>();
  return true;
}
