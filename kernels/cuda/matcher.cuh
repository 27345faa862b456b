// The match finder, with which one thread block turns one block of bytes into a list of matches. All encoders use it.
//
// A Format type describes which matches a codec can encode, and what they are worth:
//   kMinMatch, kWindow                         the minimum match length (3 or 4), and the maximum offset
//   starts_below(length), match_limit(length)  the limits on a match's start and end in a block of that length
//   literal_price(), price(offset)             the cost of one literal, and of a match
//   kRunPrice                                  the extra cost of a run of literals, compared with none
//   gain(length, offset)                       lazy matching: ranks the matches that cost less than their literals
//   kWaitingPrice                              lazy matching: the extra gain for which the next position's match wins
//   kRepeatsOffsets, prefers_repeat(a, b)      whether recent offsets are cheaper, and when to choose one
#pragma once
#include "parse.cuh"

union MatcherSpace {
  ChainSpace chains;
  struct {
    u64 worth_taking[kMatchThreads];  // a bit for each position
    union {
      SearchSpace search;
      ParseSpace parse;
    };
  };
};

// EncoderCore is the memory that needs atomics or is used most. It fits in the 48 KiB of shared memory of every card.
template <class Encoder>
struct EncoderCore {
  union alignas(16) {
    MatcherSpace matcher;
    typename Encoder::Space encoder;
  };
  ScanSpace scan;
  u32 job_slot;
};

// Links holds each position's chain link, and later its best offset. Encoders then reuse the memory for their output.
struct alignas(16) Links {
  u16 at[kMaxBlock];
};

// Wide is the layout for cards with enough shared memory to hold the block and its links as well.
template <class Encoder>
struct Wide {
  struct Shared {
    Bytes16 text[kMaxBlock / 16 + 2];  // loads from the last positions reach a little further
    Links links;
    EncoderCore<Encoder> core;
  };
  struct Scratch {
    Match matches[kMaxMatches];
  };

  static DEVICE Links& links(Shared& shared, Scratch&) { return shared.links; }

  static DEVICE Text load(Shared& shared, const u8* plain, u32 length) {
    copy_aligned<kMatchThreads>(shared.text, plain, length);
    barrier();
    return {reinterpret_cast<const u32*>(shared.text), length};
  }
};

// Narrow is the layout for all other cards. The block and its links stay in device memory, and are read through caches.
template <class Encoder>
struct Narrow {
  struct Shared {
    EncoderCore<Encoder> core;
  };
  struct Scratch {
    Links links;
    Match matches[kMaxMatches];
  };

  static DEVICE Links& links(Shared&, Scratch& scratch) { return scratch.links; }

  static DEVICE Text load(Shared&, const u8* plain, u32 length) {
    return {reinterpret_cast<const u32*>(plain), length};
  }
};

// EncodeContext is the input and the working memory for encoding one block.
template <class Encoder>
struct EncodeContext {
  Text text;
  EncoderCore<Encoder>& core;
  Links& links;
  Match* matches;

  // Once the matches are found, the first half of `links` holds the output, and the second half is temporary space.
  DEVICE u8* output() const { return reinterpret_cast<u8*>(&links); }
  DEVICE u8* temporary() const { return output() + kMaxBlock; }

  // Fills `matches`, and returns their number. Every thread must call it. It ends in a barrier.
  template <class Format>
  DEVICE u32 find_matches(Format format, Effort effort) const {
    MatcherSpace& space = core.matcher;
    link_chains(text, effort.hashed_bytes, space.chains, links.at);
    if (!has_matches(text, links.at)) return 0;
    search_chains(text, format, effort, links.at, space.search, reinterpret_cast<u8*>(space.worth_taking));
    u64 worth_taking = thread_index() * kStripe < text.length ? space.worth_taking[thread_index()] : 0;
    return choose_matches<Format>(text, effort.walks, links.at, worth_taking, space.parse, core.scan, matches);
  }
};

// Copies one run of literals for each lane. The whole warp must call it: each lane copies its own run if that is short,
// and all lanes share the long runs.
DEVICE void copy_literals(Text text, u32 from, u32 count, u8* out, u32 to) {
  constexpr u32 kShortRun = 12;
  if (count <= kShortRun) {
    NO_UNROLL for (u32 i = 0; i < count; i++) out[to + i] = text.byte(from + i);
  }
  for (u32 waiting = ballot(count > kShortRun); waiting; waiting &= waiting - 1) {
    u32 lane = trailing_zeros(waiting);
    u32 run_from = shuffle(from, lane), run_to = shuffle(to, lane), run_count = shuffle(count, lane);
    for (u32 i = lane_index(); i < run_count; i += kWarp) out[run_to + i] = text.byte(run_from + i);
  }
}

struct Encoded {
  u32 size;  // at least the block's length if compression saved nothing
  u32 planes;
};

// Encodes every job that float_encode has not taken. A payload is shorter than its block, so it is written at the
// block's own offset in `stored`.
template <template <class> class Layout, class Encoder>
DEVICE void encode_batch(BATCH_ARGUMENTS) {
  using Memory = Layout<Encoder>;
  auto& shared = shared_memory<typename Memory::Shared>();
  auto& mine = reinterpret_cast<typename Memory::Scratch*>(scratch)[block_index()];

  for (JobQueue queue(ticket, count, shared.core.job_slot); queue.next();) {
    Job& job = jobs[queue.index];
    if (barrier_any(job.status == kAllZeros || is_float(job.codec))) continue;
    EncodeContext<Encoder> context{Memory::load(shared, plain + job.plain_at, job.plain_length), shared.core,
                                   Memory::links(shared, mine), mine.matches};
    Encoded encoded = Encoder::encode(context, job.level, job.flags & kMaySplit);
    if (encoded.size >= context.text.length) encoded = {};
    barrier();
    copy_aligned<kMatchThreads>(stored + job.plain_at, context.output(), encoded.size);
    if (thread_index() == 0)
      job.stored_length = encoded.size, job.planes = encoded.planes, job.status = encoded.size ? kDone : kNotSmaller;
  }
}
