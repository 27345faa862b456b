// The match finder: one thread block turns one block of bytes into a list of matches.
//
// A Format says what its matches may be and what they are worth:
//   kMinMatch, kWindow                         the shortest match, 3 or 4, and the farthest
//   starts_below(length), match_limit(length)  where a match may start, and end
//   gain(length, offset)                       ranks the matches of a position; zero for one that it cannot hold
//   is_worth(gain, offset)                     whether a match is cheaper than its literals
//   kLookAhead, waiting_price(ahead)           what a match so far ahead must gain more, to be waited for
//   kRepeatsOffsets, prefers_repeat(a, b)      whether recent offsets are cheap, and when to take one
#pragma once
#include "parse.cuh"

union MatcherSpace {
  ChainSpace chains;
  ParseSpace parse;
};

// The part that needs atomics or is hottest. It fits the 48 KiB of shared memory that every card has.
template <class Encoder>
struct EncoderCore {
  union alignas(16) {
    MatcherSpace matcher;
    typename Encoder::Space encoder;
  };
  ScanSpace scan;
  u32 job_slot;
};

// One link or offset for each position. Encoders reuse it to assemble their output.
struct alignas(16) Links {
  u16 at[kMaxBlock];
};

// For cards with room: the block and its links are in shared memory too.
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

// For all other cards: they stay in device memory, behind the caches.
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

// What an encoder works with, for one block.
template <class Encoder>
struct Workbench {
  Text text;
  EncoderCore<Encoder>& core;
  Links& links;
  Match* matches;

  // Once the matches are found, the first half of the links holds the output, and the second is spare.
  DEVICE u8* output() const { return reinterpret_cast<u8*>(&links); }
  DEVICE u8* spare() const { return output() + kMaxBlock; }

  // Returns their number. It ends in a barrier.
  template <class Format>
  DEVICE u32 find_matches(Format format, Effort effort) const {
    MatcherSpace& space = core.matcher;
    link_chains(text, effort.hashed_bytes, space.chains, links.at);
    if (!has_matches(text, links.at)) return 0;
    search_chains(text, format, effort, links.at, reinterpret_cast<u32*>(space.parse.worth_taking));
    return choose_matches<Format>(text, effort.walks, links.at, space.parse, core.scan, matches);
  }
};

// Each lane copies its own short run; the whole warp copies each long one.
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
  u32 size;  // the block's length or more if nothing is saved
  u32 planes;
};

// Each block's stored form is shorter than it, so it goes to the same offset of `stored`.
template <template <class> class Layout, class Encoder>
DEVICE void encode_batch(BATCH_ARGUMENTS) {
  using Memory = Layout<Encoder>;
  auto& shared = shared_memory<typename Memory::Shared>();
  auto& mine = reinterpret_cast<typename Memory::Scratch*>(scratch)[block_index()];

  for (JobQueue queue(ticket, count, shared.core.job_slot); queue.next();) {
    Job& job = jobs[queue.index];
    Workbench<Encoder> bench{Memory::load(shared, plain + job.plain_at, job.plain_length), shared.core,
                             Memory::links(shared, mine), mine.matches};
    Encoded encoded = Encoder::encode(bench, job.level, job.may_split);
    if (encoded.size >= bench.text.length) encoded = {};
    barrier();
    copy_aligned<kMatchThreads>(stored + job.plain_at, bench.output(), encoded.size);
    if (thread_index() == 0)
      job.stored_length = encoded.size, job.planes = encoded.planes, job.status = encoded.size ? kDone : kNotSmaller;
  }
}
