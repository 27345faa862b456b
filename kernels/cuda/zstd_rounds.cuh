// Checks and replays the sequences of a Zstandard block, in rounds of up to kRoundSequences. That is the work of the
// team, which is the first kRoundThreads threads of the thread block.
#pragma once
#include "bits.cuh"
#include "replay.cuh"

constexpr u32 kRoundThreads = 256, kRoundShare = 4, kRoundSequences = kRoundThreads * kRoundShare;
// The last warp is the scout; see zstd_cursor.cuh.
constexpr u32 kZstdDecodeThreads = kRoundThreads + kWarp;

// RawSequence is a sequence as it was read from the stream, not yet checked. A match length of zero means no match.
struct RawSequence {
  u32 literals, match_length, offset;
};

struct RoundSpace {
  Sequence sequences[kRoundSequences];
  SequenceStarts starts;
  ReplaySpace replay;
  ScanSpace scan;
};

// Output appends to the decoded block. Each thread has its own copy.
class Output {
 public:
  DEVICE Output(u8* bytes, u32 length, RoundSpace& space) : bytes(bytes), length(length), space_(space) {}

  // Replays one round, of which `mine` is this thread's share. Unused entries come last, and are all zeros. It lowers
  // `literals_left`, and returns false if the sequences do not fit the literals or the output. The whole team must call
  // it.
  DEVICE bool replay_round(const RawSequence (&mine)[kRoundShare], const u8* literals, u32& literals_left) {
    u32 my_bytes = 0, my_literals = 0;
    UNROLL for (const RawSequence& s : mine) my_literals += s.literals, my_bytes += s.literals + s.match_length;
    Scanned position = block_scan<Add, kRoundThreads>(space_.scan, my_bytes);
    Scanned literal = block_scan<Add, kRoundThreads>(space_.scan, my_literals);
    if (position.total > length - produced || literal.total > literals_left) return false;
    Range range{produced, produced + position.total};
    space_.starts.clear<kRoundThreads>(range);
    team_barrier<kRoundThreads>();

    bool damaged = false;
    u32 at = produced + position.before, from = literal.before;
    UNROLL for (u32 i = 0; i < kRoundShare; i++) {
      u32 match_at = at + mine[i].literals, end = match_at + mine[i].match_length;
      damaged |= end > match_at && mine[i].offset - 1 >= match_at;
      if (end > at) space_.starts.mark(at);
      space_.sequences[thread_index() * kRoundShare + i] = {i32(from - at), u16(match_at - 1), u16(mine[i].offset)};
      at = end, from += mine[i].literals;
    }
    if (team_barrier_any<kRoundThreads>(damaged)) return false;
    replay<kRoundThreads>(space_.sequences, space_.starts, literals, bytes, range, space_.replay, space_.scan);
    produced = range.end, literals_left -= literal.total;
    return true;
  }

  // Appends `count` bytes, or one byte `count` times if the stride is zero. The source may be a later part of the
  // output buffer. Returns false if the bytes do not fit. Every thread must call it.
  DEVICE bool append(const u8* from, u32 count, u32 stride = 1) {
    constexpr u32 kEach = 8;
    if (count > length - produced) return false;
    for (u32 first = 0; first < count && from != bytes + produced; first += kEach * kZstdDecodeThreads) {
      u8 held[kEach];
      UNROLL for (u32 j = 0, i = first + thread_index(); j < kEach; j++, i += kZstdDecodeThreads) {
        held[j] = i < count ? from[i * stride] : 0;
      }
      barrier();
      UNROLL for (u32 j = 0, i = first + thread_index(); j < kEach; j++, i += kZstdDecodeThreads) {
        if (i < count) bytes[produced + i] = held[j];
      }
    }
    barrier();
    produced += count;
    return true;
  }

  u8* const bytes;
  const u32 length;
  u32 produced = 0;

 private:
  RoundSpace& space_;
};
