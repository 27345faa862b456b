// Bit streams, with the first bit lowest, as both Zstandard and DEFLATE have them.
#pragma once
#include "batch.cuh"

// Writes into memory that starts as zeros, so that many threads can each write their part of a stream.
class BitWriter {
 public:
  DEVICE BitWriter(u8* aligned, u32 bit) : word_(reinterpret_cast<u32*>(aligned) + bit / 32), held_(bit % 32) {}

  // The value has no bits beyond the count, which is 32 at most.
  DEVICE void put(u32 value, u32 count) {
    pending_ |= u64(value) << held_;
    if ((held_ += count) >= 32) {
      atomic_or(word_++, pending_);
      pending_ >>= 32, held_ -= 32;
    }
  }

  DEVICE void finish() {
    if (pending_) atomic_or(word_, pending_);
  }

  DEVICE u32 position(const u8* aligned) const { return 8 * (reinterpret_cast<u8*>(word_) - aligned) + held_; }

 private:
  u32* word_;
  u32 held_;
  u64 pending_ = 0;
};

// Stands in for a BitWriter, to learn how much would be written.
struct BitCounter {
  u32 bits = 0;
  DEVICE void put(u32, u32 count) { bits += count; }
};

// Reads at any bit of an aligned stream.
struct Bits {
  const u32* words;

  DEVICE u32 peek32(u32 bit) const { return funnel_right(words[bit / 32], words[bit / 32 + 1], bit); }
  DEVICE u64 peek64(u32 bit) const { return peek32(bit) | u64(peek32(bit + 32)) << 32; }
  DEVICE u32 peek(u32 bit, u32 count) const { return low_bits(peek32(bit), count); }
  DEVICE u32 byte(u32 at) const { return reinterpret_cast<const u8*>(words)[at]; }
};
