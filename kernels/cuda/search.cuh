// Match finder, stage 2: finds the best match for every position.
//
// Each position tries only a few candidates from its hash chain. That is enough because positions share what they find.
// A long match is far down the chains of its common words, but near the top for its rarest. So matches are extended in
// both directions, and each position takes the one that reaches furthest among all that cover it.
#pragma once
#include "chains.cuh"
#include "starts.cuh"

constexpr u32 kSearchTile = kGroupSize * kMatchThreads;

// Effort holds the search parameters of one compression level.
struct Effort {
  u32 hashed_bytes;    // 3 to 7
  u32 depth;           // candidates tried for each position
  u32 compared_bytes;  // of each candidate; 8 or 16
  u32 extension;       // the most bytes by which the search extends a match in each direction; a multiple of 16
  bool plans;          // whether plan_starts replaces lazy matching
  u32 walks;           // passes of the parse
};

struct SearchSpace {
  // The best extended match that starts at each position of the tile. The extra group takes a match that starts just
  // after the tile, and is never read.
  Group extended[kMatchThreads + 1];
};

// Tries `depth` candidates for each position of the group at `first`. It has no branch, so all lanes stay busy.
template <class Format, u32 ComparedBytes>
DEVICE Group search_group(Text text, u32 first, u32 depth, const u16* links) {
  u32 match_limit = Format::match_limit(text.length), candidates[kGroupSize];
  Snippet<ComparedBytes> mine[kGroupSize];
  UNROLL for (u32 i = 0; i < kGroupSize; i++) {
    mine[i] = text.from(first).load<ComparedBytes>(i);
    candidates[i] = first + i;
  }
  Group best{};
  NO_UNROLL for (; depth; depth--) {
    UNROLL for (u32 i = 0; i < kGroupSize; i++) {
      u32 at = first + i, candidate = candidates[i] = links[candidates[i]];
      u32 end = min(at + mine[i].common_prefix(text.load<ComparedBytes>(candidate)), match_limit);
      bool usable = Format::kWindow < kMaxBlock ? at - candidate - 1 < Format::kWindow : candidate < at;
      best.at[i].keep_better(usable ? Found::of(end, at - candidate) : Found{});
    }
  }
  return best;
}

// Measures the match with this offset around `middle`, which is a multiple of four, and notes it at its start.
DEVICE void extend_match(Text text, u32 middle, u32 offset, u32 extension, u32 tile, u32 match_limit,
                         SearchSpace& space) {
  constexpr u32 kStep = 16;
  u32 start = middle, end = middle;
  NO_UNROLL for (u32 done = 0; done < extension && end == middle + done && end < match_limit; done += kStep) {
    end += text.from(end).load<kStep>(0).common_prefix(text.load<kStep>(end - offset));
  }
  NO_UNROLL for (u32 done = 0; done < extension && start == middle - done && start >= offset + kStep; done += kStep) {
    start -= text.from(start - kStep).load<kStep>(0).common_suffix(text.load<kStep>(start - kStep - offset));
  }
  u32 place = saturating_sub(start, tile);
  atomic_max(&space.extended[place / kGroupSize].at[place % kGroupSize].packed,
             Found::of(min(end, match_limit), offset).packed);
}

// Replaces each link with the offset of the position's best match, and sets the position's bit in `worth_taking` if a
// match should start there. Every thread must call it. It ends in a barrier.
//
// Tiles are processed from the end backwards. Chains lead only to earlier tiles, so no link is needed after it has been
// replaced.
template <class Format>
DEVICE void search_chains(Text text, Format format, Effort effort, u16* links, SearchSpace& space, u8* worth_taking) {
  u32 starts_below = Format::starts_below(text.length), me = thread_index();
  NO_UNROLL for (u32 tile = divide_up(text.length, kSearchTile) * kSearchTile; tile > 0;) {
    tile -= kSearchTile;
    space.extended[me] = {};
    u32 first = tile + me * kGroupSize;
    Group best{};
    if (first < starts_below)
      best = effort.compared_bytes == 8 ? search_group<Format, 8>(text, first, effort.depth, links)
                                        : search_group<Format, 16>(text, first, effort.depth, links);
    UNROLL for (u32 i = 1; i < kGroupSize; i++) best.at[i].keep_better(best.at[i - 1]);
    barrier();
    if (Found last = best.at[kGroupSize - 1]; last.end() >= first + kGroupSize)
      extend_match(text, first + kGroupSize, last.offset(), effort.extension, tile, Format::match_limit(text.length),
                   space);
    barrier();

    // A running maximum gives each position the best match that starts at or before it, within the warp.
    Group extended = space.extended[me];
    UNROLL for (u32 i = 1; i < kGroupSize; i++) extended.at[i].keep_better(extended.at[i - 1]);
    u32 through = warp_scan_inclusive<Max>(max(best.at[kGroupSize - 1].packed, extended.at[kGroupSize - 1].packed));
    Found inherited{shuffle_up(through, 1)};
    u64 offsets = 0;
    UNROLL for (u32 i = 0; i < kGroupSize; i++) {
      best.at[i].keep_better(extended.at[i]);
      if (lane_index() > 0) best.at[i].keep_better(inherited);
      offsets |= u64(best.at[i].offset()) << 16 * i;
    }
    *reinterpret_cast<u64*>(links + first) = offsets;
    u32* spare = &space.extended[me - lane_index()].at[0].packed;
    u32 starts = effort.plans ? plan_starts(format, best, first, starts_below, spare)
                              : lazy_starts(format, best, first, starts_below);
    u32 earlier_starts = shuffle_up(starts, 1);
    if (me % 2) worth_taking[first / 8] = earlier_starts | starts << kGroupSize;
  }
  barrier();
}

// Samples up to one position per thread, and returns whether a full search is worthwhile. It is not for data that is
// already compressed, or that is all numbers.
DEVICE bool has_matches(Text text, const u16* links) {
  constexpr u32 kMinSampledLength = 8192, kDepth = 16, kLength = 6, kEnough = 3;
  if (text.length < kMinSampledLength) return true;
  u32 stride = text.length / kMatchThreads;
  // Each thread samples at a different offset in its stride, so that periodic data cannot evade all samples.
  u32 at = thread_index() * stride + (thread_index() * 2654435761u >> 16) % stride, candidate = at;
  u64 mine = text.load8(at);
  bool found = false;
  NO_UNROLL for (u32 tries = kDepth; tries && !found; tries--) {
    candidate = links[candidate];
    found = candidate < at && (text.load8(candidate) ^ mine) << 8 * (8 - kLength) == 0;
  }
  return barrier_count(found) >= kEnough;
}
