// The last step of the search: decides for each position whether the parse should take its match or a literal.
#pragma once
#include "scan.cuh"

// Prices are in sixteenths of a bit.
constexpr u32 kBit = 16;

// Each thread searches a group of consecutive positions.
constexpr u32 kGroupSize = 4;

// Found packs a match's end and offset, so that the larger value is the match that ends later, or else the nearer one.
// Zero stands for no match.
struct Found {
  u32 packed;

  static DEVICE Found of(u32 end, u32 offset) { return {(end << 16) - offset}; }
  DEVICE u32 end() const { return (packed >> 16) + 1; }
  DEVICE u32 offset() const { return u16(-packed); }
  DEVICE void keep_better(Found other) { packed = max(packed, other.packed); }
};

// Group holds a match for each position of a group.
struct alignas(16) Group {
  Found at[kGroupSize];
};

template <class Format>
DEVICE bool can_start(Found match, u32 at, u32 starts_below) {
  return (match.end() >= at + Format::kMinMatch) & (at < starts_below);
}

// Returns a bit for each position of the group at `first` whose match is better than literals, and than one literal
// followed by the next position's match. The whole warp must call it.
template <class Format>
DEVICE u32 lazy_starts(Format format, const Group& best, u32 first, u32 starts_below) {
  u32 gains[kGroupSize + 1], starts = 0;
  UNROLL for (u32 i = 0; i < kGroupSize; i++) {
    u32 length = best.at[i].end() - (first + i), offset = best.at[i].offset(), gain = Format::gain(length, offset);
    bool saves = (length >= 16) | (length * format.literal_price() > Format::price(offset));
    gains[i] = can_start<Format>(best.at[i], first + i, starts_below) && saves ? gain : 0;
  }
  gains[kGroupSize] = shuffle(lane_index() ? gains[0] : 0, lane_index() + 1);
  UNROLL for (u32 i = 0; i < kGroupSize; i++) {
    starts |= u32(gains[i] && gains[i] + Format::kWaitingPrice >= gains[i + 1]) << i;
  }
  return starts;
}

// Does what lazy_starts does, but finds the matches that together save the most over all the warp's positions.
// `savings` must have a word for each of those.
//
// A match is worth what it saves, plus the most that can be saved from its end. All positions apply that rule at once,
// so each pass looks one match further ahead, until nothing changes.
template <class Format>
DEVICE u32 plan_starts(Format format, const Group& best, u32 first, u32 starts_below, u32* savings) {
  constexpr u32 kWindow = kGroupSize * kWarp;
  u32 lane = lane_index(), window = first - lane * kGroupSize, ends[kGroupSize], own[kGroupSize];
  u32* mine = savings + lane * kGroupSize;
  UNROLL for (u32 i = 0; i < kGroupSize; i++) {
    u32 end = best.at[i].end(), inside = min(end, window + kWindow);
    // A match that leaves the window may spare the next window a match, and does so more often the longer it is.
    u32 beyond = end > inside ? 12 * kBit + (end - inside) * kBit / 2 : 0;
    u32 saved = (inside - (first + i)) * format.literal_price() + beyond, price = Format::price(best.at[i].offset());
    own[i] = can_start<Format>(best.at[i], first + i, starts_below) ? saturating_sub(saved, price) : 0;
    ends[i] = own[i] ? inside - window : kWindow;
    mine[i] = 0;
  }
  for (u32 before = 0;;) {
    warp_barrier();
    u32 worth[kGroupSize], most = 0, sum = 0, starts = 0;
    UNROLL for (u32 i = 0; i < kGroupSize; i++) {
      worth[i] = own[i] + (ends[i] < kWindow ? savings[ends[i]] : 0);
      most = max(most, worth[i]), sum += worth[i];
    }
    UNROLL for (u32 by = 1; by < kWarp; by *= 2) most = max(most, shuffle(most, min(lane + by, kWarp - 1)));
    u32 later = shuffle(lane ? most : 0, lane + 1);
    warp_barrier();
    UNROLL for (u32 i = kGroupSize; i-- > 0;) {
      mine[i] = max(worth[i], saturating_sub(later, Format::kRunPrice));
      starts |= u32(own[i] && worth[i] == mine[i]) << i;
      later = max(later, worth[i]);
    }
    if (!ballot(sum != before)) return starts;
    before = sum;
  }
}
