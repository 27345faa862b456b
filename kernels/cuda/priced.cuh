// What matches are worth in a format with entropy coding, where a far offset costs more bits than a near one.
#pragma once
#include "parse.cuh"

struct PricedFormat {
  u32 literal_price;  // in sixteenths of a bit

  // A byte more of match is worth this many bits of offset: less than a literal costs, since a later match would
  // often have covered it.
  static constexpr u32 kByteGain = 4;
  static constexpr u32 kMinMatch = 3, kWindow = kMaxBlock, kBias = 4;

  static DEVICE u32 starts_below(u32 length) { return excess(length, kMinMatch - 1); }
  static DEVICE u32 match_limit(u32 length) { return length; }

  static DEVICE u32 gain(u32 length, u32 offset) {
    return length < kMinMatch ? 0 : kByteGain * length + kBias - highest_bit(offset | 1);
  }

  // `overhead` is the bits of a match besides its offset's.
  DEVICE bool saves(u32 gain, u32 offset, u32 overhead) const {
    u32 length = (gain + highest_bit(offset) - kBias) / kByteGain;
    return length >= 16 || length * literal_price > 16 * (highest_bit(offset) + overhead);
  }

  static constexpr u32 kLookAhead = 2;
  static DEVICE u32 waiting_price(u32 ahead) { return ahead == 1 ? 3 : 7; }
};
