// Reads the tables of a Zstandard block. One whole warp must call each function that builds a table, and all its lanes
// read the same headers. Positions are byte offsets in the stream, unless they are named `bit`. A
// function that returns a position returns zero for a damaged stream.
#pragma once
#include "bits.cuh"
#include "fse.cuh"

// FseCell is one cell of a decoding table. Each bit count has a byte of its own, so adding the cells of three tables
// adds up their counts.
struct FseCell {
  u32 packed;

  DEVICE u32 state_bits() const { return packed & 0xFF; }
  DEVICE u32 extra_bits() const { return packed >> 8 & 0xFF; }
  DEVICE u32 symbol() const { return packed >> 16 & 63; }
  // Returns the next state, whose low bits are the highest state_bits() bits of `ahead`.
  DEVICE u32 next(u32 ahead) const { return funnel_left(ahead, packed >> 22, packed); }
  // Returns `ahead` without those bits.
  DEVICE u32 skip(u32 ahead) const { return funnel_left(0, ahead, packed); }
};

// Fills `table` from the normalized counts in `space`. `extra_bits` may be null.
DEVICE void build_fse_decoder(FseSpace& space, u32 log, const u8* extra_bits, FseCell* table) {
  lay_out_fse(space, log, [&](u32 cell, u32 symbol, u32 rank) {
    u32 state = space.cells(symbol) + rank, bits = log - highest_bit(state);
    table[cell] = {bits | (extra_bits ? extra_bits[symbol] : 0) << 8 | symbol << 16 |
                   (state - (1 << log >> bits)) << 22};
  });
}

// Reads a table's description into space.normalized and `log`, and returns the description's end.
DEVICE u32 read_fse_counts(Bits stream, u32 at, u32 end, u32 symbols, u32 max_log, FseSpace& space, u32& log) {
  space.give_all_to(kMaxFseSymbols);
  warp_barrier();
  u32 bit = 8 * at + 4, symbol = 0;
  log = stream.peek(8 * at, 4) + 5;
  if (log > max_log) return 0;
  NO_UNROLL for (u32 left = 1 << log; left > 0;) {
    if (symbol >= symbols || bit >= 8 * end) return 0;
    u32 bits = highest_bit(left + 1) + 1, short_values = (1 << bits) - 1 - (left + 1), value = stream.peek(bit, bits);
    if (low_bits(value, bits - 1) < short_values) {
      value = low_bits(value, --bits);
    } else if (value >> (bits - 1)) {
      value -= short_values;
    }
    if (lane_index() == 0) space.normalized[symbol] = value - 1;
    bit += bits, symbol++, left -= value ? value - 1 : 1;
    NO_UNROLL for (u32 zeros = 3; value == 1 && zeros == 3 && symbol < symbols; bit += 2) symbol += zeros =
        stream.peek(bit, 2);
  }
  return bit <= 8 * end ? divide_up(bit, 8) : 0;
}

// Returns the bit position from which a backward stream is read: that of the highest set bit in its last byte.
DEVICE u32 last_bit(Bits stream, u32 at, u32 end) {
  return at < end && stream.byte(end - 1) ? 8 * (end - 1) + highest_bit(stream.byte(end - 1)) : 0;
}

struct HuffmanTable {
  u16 cells[1 << kZstdMaxCodeLength];  // a symbol in the low byte, and its code's length in the high byte
  u32 log;                             // zero until a block has had a code
};

struct HuffmanReadSpace {
  u8 weights[256];
  FseSpace fse;
  FseCell table[1 << kWeightsLog];
};

// Decodes FSE-compressed Huffman weights, and returns their number, or zero if they are damaged.
DEVICE u32 read_compressed_weights(Bits stream, u32 at, u32 end, HuffmanReadSpace& space) {
  u32 log;
  at = read_fse_counts(stream, at, end, kZstdMaxCodeLength + 2, kWeightsLog, space.fse, log);
  if (!at) return 0;
  build_fse_decoder(space.fse, log, nullptr, space.table);
  u32 bit = last_bit(stream, at, end);
  if (bit < 8 * at + 2 * log) return 0;
  bit -= 2 * log;
  // Two states alternate until too few bits are left to update one.
  FseCell turn = space.table[stream.peek(bit + log, log)], other = space.table[stream.peek(bit, log)];
  NO_UNROLL for (u32 count = 0; count < 254; count++) {
    if (lane_index() == 0) space.weights[count] = turn.symbol(), space.weights[count + 1] = other.symbol();
    if (bit < 8 * at + turn.state_bits()) return count + 2;
    FseCell next = space.table[turn.next(stream.peek32(bit - 32))];
    bit -= turn.state_bits();
    turn = other, other = next;
  }
  return 0;
}

// Reads the description of a Huffman code into `table`, and returns the description's end.
DEVICE u32 read_huffman_table(Bits stream, u32 at, u32 end, HuffmanReadSpace& space, HuffmanTable& table) {
  u32 lane = lane_index(), header = stream.byte(at++), count = header - 127;
  u32 description_end = at + (header < 128 ? header : divide_up(count, 2));
  if (description_end > end) return 0;
  if (header < 128) {
    count = read_compressed_weights(stream, at, description_end, space);
  } else {
    for (u32 i = lane; i < count; i += kWarp) space.weights[i] = stream.byte(at + i / 2) >> (i % 2 ? 0 : 4) & 15;
  }
  warp_barrier();

  // The last weight is not stored. It is the one that makes the code complete.
  u32 filled = 0;
  for (u32 i = lane; i < count; i += kWarp) filled += 1 << space.weights[i] >> 1;
  filled = warp_total<Add>(filled);
  if (!filled) return 0;
  u32 log = highest_bit(filled) + 1, rest = (1 << log) - filled;
  if (log > kZstdMaxCodeLength || bit_count(rest) != 1) return 0;
  if (lane == 0) space.weights[count] = highest_bit(rest) + 1, table.log = log;
  warp_barrier();

  NO_UNROLL for (u32 weight = 1, cell = 0; weight <= log; weight++) {
    u32 cells_each = 1 << (weight - 1);
    NO_UNROLL for (u32 first = 0; first <= count; first += kWarp) {
      bool mine = first + lane <= count && space.weights[first + lane] == weight;
      u32 lanes = ballot(mine), start = cell + cells_each * bit_count(lanes & lanes_below());
      for (u32 i = 0; mine && i < cells_each; i++) table.cells[start + i] = (first + lane) | (log + 1 - weight) << 8;
      cell += cells_each * bit_count(lanes);
    }
  }
  warp_barrier();
  return description_end;
}
