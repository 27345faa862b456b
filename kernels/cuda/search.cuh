// Match finder, stage 2: every position walks its chain for its best match.
#pragma once
#include "chains.cuh"

constexpr u32 kMinMatch = 4;

struct Effort {
  u32 hashed_bytes;  // 4 to 7
  u32 depth;         // candidates tried for each position
  u32 nice_length;   // matches at least this long count as equally good; 16 or more
};

// Replaces each link with the offset of the best match, and sets a bit in `worth_taking` where that match is
// better than a literal followed by the next position's match.
//
// Tiles go from the end backwards, since no chain of an earlier tile passes through a later one.
template <class Format>
DEVICE void search_chains(Text text, Effort effort, u16* links, u32* worth_taking) {
  constexpr u32 kPerLane = 4, kTile = kPerLane * kMatchThreads;
  u32 starts_below = Format::starts_below(text.length), match_limit = Format::match_limit(text.length);

  for (u32 tile = divide_up(text.length, kTile); tile-- > 0;) {
    u32 first = tile * kTile + warp_index() * kPerLane * kWarp + lane_index();
    u32 offsets[kPerLane], gain_after = 0;

    UNROLL for (i32 i = kPerLane - 1; i >= 0; i--) {
      u32 at = first + i * kWarp, best_gain = 0, best_offset = 0;
      if (at < starts_below) {
        Bytes16 mine = text.load16(at);
        u32 room = min(match_limit - at, effort.nice_length), candidate = at;
        NO_UNROLL for (u32 tries = effort.depth; tries; tries--) {
          candidate = links[candidate];
          u32 length = common_prefix(mine, text.load16(candidate));
          if (effort.nice_length > 16 && length == 16 && candidate < at)
            length = text.match_end(at + 16, at - candidate, at + room) - at;
          u32 gain = Format::gain(min(length, room), at - candidate);
          if (candidate < at && gain > best_gain) best_gain = gain, best_offset = at - candidate;
        }
      }
      offsets[i] = best_offset;

      u32 next_gain = shuffle(lane_index() == 0 ? gain_after : best_gain, lane_index() + 1);
      u32 taken = ballot(best_gain && best_gain + Format::kLiteralPrice >= next_gain);
      if (lane_index() == 0) worth_taking[at / kWarp] = taken;
      gain_after = best_gain;
    }

    barrier();
    UNROLL for (u32 i = 0; i < kPerLane; i++) links[first + i * kWarp] = offsets[i];
  }
  barrier();
}
