// Optimal Huffman codes of limited length, made by a thread block with one thread for each symbol.
#pragma once
#include "chains.cuh"

constexpr u32 kMostSymbols = 288;

struct HuffmanSpace {
  u32 leaves[kMostSymbols];
  u32 lists[2][2 * kMostSymbols];
};

// How many of the first `count` values, which ascend, are below the limit.
template <class Value>
DEVICE u32 count_below(u32 count, u32 limit, Value value) {
  u32 low = 0;
  NO_UNROLL while (low < count) {
    u32 middle = (low + count) / 2;
    if (value(middle) < limit) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

// Sets each symbol's code length, by package-merge: each round pairs up the last list, and merges those packages
// with the leaves. A leaf's length is the number of lists in which it is among the items that the code needs.
// Two symbols at least must have a count. Every thread must call; it ends in a barrier.
template <u32 LongestCode>
DEVICE void huffman_lengths(const u32* counts, u32 symbols, HuffmanSpace& space, u8* lengths) {
  u32 me = thread_index(), weight = me < symbols ? counts[me] : 0, rank = 0;
  if (weight) {
    for (u32 other = 0; other < symbols; other++) rank += counts[other] - 1 < weight - (other >= me);
    space.leaves[rank] = space.lists[0][rank] = weight;
  }
  u32 leaves = barrier_count(weight), size = leaves;

  u32 place[LongestCode];
  place[0] = rank;
  UNROLL for (u32 round = 1; round < LongestCode; round++) {
    const u32* last = space.lists[(round - 1) % 2];
    u32* list = space.lists[round % 2];
    auto package = [last](u32 i) { return last[2 * i] + last[2 * i + 1]; };
    u32 packages = size / 2, mine = me - kMatchThreads / 2;
    place[round] = weight ? rank + count_below(packages, weight, package) : 0;
    if (weight) list[place[round]] = weight;
    if (mine < packages)
      list[mine + count_below(leaves, package(mine) + 1, [&](u32 i) { return space.leaves[i]; })] = package(mine);
    size = leaves + packages;
    barrier();
  }

  u32 length = 0, needed = 2 * leaves - 2;
  UNROLL for (u32 round = LongestCode; round-- > 0;) {
    bool among = weight && place[round] < needed;
    length += among;
    needed = 2 * (needed - barrier_count(among));
  }
  if (me < symbols) lengths[me] = length;
  barrier();
}

// A code in the low 16 bits, and its length above.
struct Code {
  u32 packed;

  DEVICE u32 bits() const { return packed & 0xFFFF; }
  DEVICE u32 length() const { return packed >> 16; }
};

enum class CodeOrder { kShortFirst, kLongFirst };

// A symbol's code in the canonical order, with its first bit highest. Codes of one length go by symbol.
DEVICE u32 canonical_code(const u8* lengths, u32 symbols, u32 symbol, CodeOrder order) {
  u32 mine = lengths[symbol], space_before = 0;
  for (u32 other = 0; other < symbols; other++) {
    u32 length = lengths[other];
    bool before = length == mine ? other < symbol : (length < mine) == (order == CodeOrder::kShortFirst);
    space_before += length && before ? 0x10000 >> length : 0;
  }
  return space_before >> (16 - mine);
}
