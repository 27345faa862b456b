// For formats whose sequences must be read one after another. One thread reads a round of them from a window of
// the stream in shared memory; then all threads check and replay that round.
#pragma once
#include "bits.cuh"
#include "replay.cuh"

// Few threads, so that a multiprocessor holds many blocks, and some read while others replay.
constexpr u32 kRoundThreads = 256, kRoundShare = 4, kRoundSequences = kRoundThreads * kRoundShare;
constexpr u32 kWindowWords = 1024;

// A sequence as the stream has it, not yet checked. A match of length zero is none.
struct RawSequence {
  u32 literals, match_length, offset;
};

struct RoundSpace {
  union {
    u64 read[kRoundSequences];  // what the reading thread left, in its own form
    Sequence sequences[kRoundSequences];
  };
  SequenceStarts starts;
  union {
    u32 window[kWindowWords + 4];
    ReplaySpace replay;
  };
  ScanSpace scan;
};

// Every thread of the block keeps its own copy.
class Output {
 public:
  DEVICE Output(u8* bytes, u32 length, RoundSpace& space) : bytes(bytes), length(length), space_(space) {}

  // Plays each thread's share of a round. Unused places, which come last, are all zeros. It advances `literals` and
  // returns false if the sequences do not fit the literals or the output.
  DEVICE bool play(const RawSequence (&mine)[kRoundShare], const u8*& literals, u32& literals_left) {
    u32 my_bytes = 0, my_literals = 0;
    UNROLL for (const RawSequence& s : mine) my_literals += s.literals, my_bytes += s.literals + s.match_length;
    Scanned position = block_scan<Add, kRoundThreads>(space_.scan, my_bytes);
    Scanned literal = block_scan<Add, kRoundThreads>(space_.scan, my_literals);
    if (position.total > length - made || literal.total > literals_left) return false;
    Range range{made, made + position.total};
    space_.starts.clear<kRoundThreads>(range);
    barrier();

    bool damaged = false;
    u32 at = made + position.before, from = literal.before;
    UNROLL for (u32 i = 0; i < kRoundShare; i++) {
      u32 match_at = at + mine[i].literals, end = match_at + mine[i].match_length;
      damaged |= end > match_at && mine[i].offset - 1 >= match_at;
      if (end > at) space_.starts.mark(at);
      space_.sequences[thread_index() * kRoundShare + i] = {i32(from - at), u16(match_at - 1), u16(mine[i].offset)};
      at = end, from += mine[i].literals;
    }
    if (barrier_any(damaged)) return false;
    replay<kRoundThreads>(space_.sequences, space_.starts, literals, bytes, range, space_.replay, space_.scan);
    made = range.end, literals += literal.total, literals_left -= literal.total;
    return true;
  }

  // Appends bytes, or with a stride of zero one byte many times. They may lie further on in the output itself.
  DEVICE bool append(const u8* from, u32 count, u32 stride = 1) {
    constexpr u32 kEach = 8;
    if (count > length - made) return false;
    for (u32 first = 0; first < count && from != bytes + made; first += kEach * kRoundThreads) {
      u8 held[kEach];
      UNROLL for (u32 j = 0, i = first + thread_index(); j < kEach; j++, i += kRoundThreads) held[j] =
          i < count ? from[i * stride] : 0;
      barrier();
      UNROLL for (u32 j = 0, i = first + thread_index(); j < kEach; j++, i += kRoundThreads) {
        if (i < count) bytes[made + i] = held[j];
      }
    }
    barrier();
    made += count;
    return true;
  }

  u8* const bytes;
  const u32 length;
  u32 made = 0;

 private:
  RoundSpace& space_;
};

// Fills the window from a word of the stream on, as far as the stream's bytes go and a little further.
DEVICE void load_window(RoundSpace& space, Bits stream, u32 stream_bytes, u32 first_word) {
  for (u32 i = thread_index(); i < sizeof space.window / 4; i += kRoundThreads)
    space.window[i] = first_word + i <= stream_bytes / 4 ? stream.words[first_word + i] : 0;
  barrier();
}

// Decoder is made from a stream, its length, an Output, the shared memory, and which warp is to do the reading.
template <class Decoder, Codec codec>
DEVICE void decode_batch(BATCH_ARGUMENTS) {
  auto& shared = shared_memory<typename Decoder::Shared>();
  for (JobQueue queue(ticket, count, shared.job_slot); queue.next();) {
    Job& job = jobs[queue.index];
    if (!is_to_decode(job, codec)) continue;
    // The reading warps of neighbouring thread blocks should not all share one scheduler.
    u32 reader = queue.index * 2654435761u >> 30;
    Decoder decoder{Bits{reinterpret_cast<const u32*>(stored + job.stored_at)}, job.stored_length,
                    Output(plain + job.plain_at, job.plain_length, shared.round), shared, reader};
    if (!(decoder.run() && decoder.out.made == decoder.out.length) && thread_index() == 0) job.status = kDamaged;
  }
}
