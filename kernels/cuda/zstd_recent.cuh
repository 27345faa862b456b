// Resolves Zstandard's repeat offsets for a whole round in parallel.
//
// The effect of a run of sequences on the three recent offsets can be expressed without knowing their values. Each
// becomes either a constant, or one of the previous three minus some amount. Such effects compose, so a scan gives
// every thread the offsets at the start of its share of the round.
#pragma once
#include "zstd_rounds.cuh"

struct RecentOffsets {
  // The top two bits of a value say which previous offset it is relative to. Zero means that it is a constant.
  static constexpr u32 kTag = 1 << 30, kBias = 1 << 20;
  u32 first, second, third;

  static DEVICE RecentOffsets unchanged() { return {kTag + kBias, 2 * kTag + kBias, 3 * kTag + kBias}; }

  // Applies a sequence's offset value, which must be at most kBias. Afterwards, `first` is the sequence's actual
  // offset.
  DEVICE void use(u32 value, bool has_literals) {
    u32 which = value > 3 ? 4 : value - has_literals;
    u32 offset = which == 0 ? first : which == 1 ? second : which == 2 ? third : which == 3 ? first - 1 : value - 3;
    if (which >= 2) third = second;
    if (which >= 1) second = first;
    first = offset;
  }

  DEVICE u32 resolve(u32 value) const {
    u32 tag = value / kTag;
    return tag == 0 ? value : (tag == 1 ? first : tag == 2 ? second : third) + value % kTag - kBias;
  }

  DEVICE RecentOffsets then(RecentOffsets effect) const {
    return {resolve(effect.first), resolve(effect.second), resolve(effect.third)};
  }

  DEVICE RecentOffsets from_lane_below(u32 by) const {
    RecentOffsets below{shuffle_up(first, by), shuffle_up(second, by), shuffle_up(third, by)};
    return lane_index() >= by ? below : unchanged();
  }
};

using WarpEffects = RecentOffsets[kRoundThreads / kWarp];

// Replaces each sequence's offset value with its actual offset, and advances `recent` to the end of the round. The
// whole team must call it.
DEVICE void resolve_offsets(RawSequence (&mine)[kRoundShare], RecentOffsets& recent, WarpEffects& warps) {
  RecentOffsets effect = RecentOffsets::unchanged();
  UNROLL for (const RawSequence& s : mine) {
    if (s.match_length) effect.use(s.offset, s.literals);
  }
  UNROLL for (u32 by = 1; by < kWarp; by *= 2) effect = effect.from_lane_below(by).then(effect);
  if (lane_index() == kWarp - 1) warps[warp_index()] = effect;
  team_barrier<kRoundThreads>();

  RecentOffsets here = recent;
  NO_UNROLL for (u32 warp = 0; warp < kRoundThreads / kWarp; warp++) {
    if (warp == warp_index()) here = recent;
    recent = recent.then(warps[warp]);
  }
  here = here.then(effect.from_lane_below(1));
  UNROLL for (RawSequence& s : mine) {
    if (s.match_length) here.use(s.offset, s.literals), s.offset = here.first;
  }
}
