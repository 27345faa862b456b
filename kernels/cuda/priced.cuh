// The cost model for formats with entropy coding, in which a large offset takes more bits than a small one.
#pragma once
#include "parse.cuh"

struct PricedFormat {
  u32 byte_price;  // the average over the whole block

  // The bytes that no match covers are the rarer ones.
  DEVICE u32 literal_price() const { return byte_price + kBit; }

  // One more byte of match length is worth kByteGain bits of offset. That is less than the cost of a literal, because a
  // later match would often have covered the byte anyway.
  static constexpr u32 kByteGain = 4;
  static constexpr u32 kMinMatch = 3, kWindow = kMaxBlock, kBias = 4;

  static DEVICE u32 starts_below(u32 length) { return saturating_sub(length, kMinMatch - 1); }
  static DEVICE u32 match_limit(u32 length) { return length; }

  static DEVICE u32 gain(u32 length, u32 offset) { return kByteGain * length + kBias - highest_bit(offset); }
  static constexpr u32 kWaitingPrice = 2;
};
