// The match finder: one thread block turns one block of bytes into a list of matches.
//
// A Format says what its matches may be and what they are worth:
//   starts_below(length), match_limit(length)  where a match may start, and end
//   gain(length, offset)                       its worth; zero if it is shorter than kMinMatch
//   kLiteralPrice                              what the next position's match must gain more, to be waited for
#pragma once
#include "parse.cuh"

// The part that needs atomics or is hottest. It fits the 48 KiB of shared memory that every card has.
struct MatcherCore {
  union {
    ChainSpace chains;
    ParseSpace parse;
  };
  ScanSpace scan;
  u32 job_slot;
};

// One link or offset for each position. Encoders reuse it to assemble their output.
struct alignas(16) Links {
  u16 at[kMaxBlock];
};

// For cards with room: the block and its links are in shared memory too.
struct WideMatcher {
  struct Shared {
    Bytes16 text[kMaxBlock / 16 + 2];  // loads from the last positions reach a little further
    Links links;
    MatcherCore core;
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
struct NarrowMatcher {
  struct Shared {
    MatcherCore core;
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

// Returns the number of matches. It ends in a barrier, after which `links` is free.
template <class Format>
DEVICE u32 find_matches(Text text, Effort effort, MatcherCore& core, Links& links, Match* matches) {
  link_chains(text, effort.hashed_bytes, core.chains, links.at);
  search_chains<Format>(text, effort, links.at, reinterpret_cast<u32*>(core.parse.worth_taking));
  return choose_matches<Format>(text, links.at, core.parse, core.scan, matches);
}
