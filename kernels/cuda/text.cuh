// Reads and compares a block's bytes at any position, using only aligned loads.
#pragma once
#include "batch.cuh"

// Snippet is a few consecutive bytes of a block, in registers.
template <u32 Bytes>
struct Snippet {
  static constexpr u32 kWords = Bytes / 4;
  u32 words[kWords];

  // Returns the number of leading bytes that are equal. It has no branch, so a warp never diverges in it.
  DEVICE u32 common_prefix(const Snippet& other) const {
    u32 difference = 0, before = 0;
    UNROLL for (u32 i = kWords; i-- > 0;) {
      if (u32 here = words[i] ^ other.words[i]; here || i == kWords - 1) difference = here, before = 4 * i;
    }
    return before + trailing_zeros(difference) / 8;
  }

  // Does the same for the trailing bytes.
  DEVICE u32 common_suffix(const Snippet& other) const {
    u32 difference = 0, after = 0;
    UNROLL for (u32 i = 0; i < kWords; i++) {
      if (u32 here = words[i] ^ other.words[i]; here || i == 0) difference = here, after = Bytes - 4 - 4 * i;
    }
    return after + leading_zeros(difference) / 8;
  }
};

// Text is the block that is being compressed.
struct Text {
  const u32* words;
  u32 length;

  DEVICE u8 byte(u32 at) const { return reinterpret_cast<const u8*>(words)[at]; }

  DEVICE u64 load8(u32 at) const {
    const u32* w = words + at / 4;
    return funnel_right(w[0], w[1], at * 8) | u64(funnel_right(w[1], w[2], at * 8)) << 32;
  }

  template <u32 Bytes>
  DEVICE Snippet<Bytes> load(u32 at) const {
    const u32* w = words + at / 4;
    Snippet<Bytes> snippet;
    UNROLL for (u32 i = 0; i < Bytes / 4; i++) snippet.words[i] = funnel_right(w[i], w[i + 1], at * 8);
    return snippet;
  }

  // Returns the text from `at`, which must be a multiple of four. Loads from it at constant positions are cheaper.
  DEVICE Text from(u32 at) const { return {words + at / 4, length - at}; }

  // Returns the first position from `at` whose byte differs from the one `offset` earlier, or `limit` if there is none.
  DEVICE u32 match_end(u32 at, u32 offset, u32 limit) const {
    u64 difference = 0;
    NO_UNROLL for (; at < limit; at += 8) {
      difference = load8(at) ^ load8(at - offset);
      if (difference) break;
    }
    return min(at + trailing_zeros64(difference) / 8, limit);
  }

  // Does what match_end does, faster for a long match. A whole warp must call it, with the same arguments in all lanes.
  DEVICE u32 match_end_by_warp(u32 at, u32 offset, u32 limit) const {
    for (;; at += 8 * kWarp) {
      u32 mine = at + 8 * lane_index();
      u32 end = match_end(mine, offset, min(mine + 8, limit));
      u32 stopped = ballot(end < mine + 8);
      if (stopped) return shuffle(end, trailing_zeros(stopped));
    }
  }
};
