// Builds, describes and encodes with a finite state entropy (FSE) table. A whole warp must call each function, except
// describe_fse and FseEncoder's start, step and end.
#pragma once
#include "bits.cuh"
#include "fse.cuh"

// FseEncoder is an encoding table. A state is the table's size plus the index of a cell.
struct FseEncoder {
  struct alignas(8) Step {
    u32 bits_bias;   // (state + bits_bias) >> 16 is the number of bits to write
    i32 place_bias;  // the next state is states[(state >> bits) + place_bias]
  } steps[kMaxFseSymbols];
  u16 states[1 << kMaxFseLog];  // grouped by symbol
  u32 log;

  DEVICE void build(FseSpace& space, u32 accuracy) {
    warp_barrier();
    for (u32 symbol = lane_index(), before = 0; symbol < kMaxFseSymbols; symbol += kWarp) {
      u32 cells = space.cells(symbol), end = before + warp_scan_inclusive<Add>(cells);
      u32 max_bits = accuracy - highest_bit(cells | 1);
      steps[symbol] = {(max_bits << 16) - (cells << max_bits), i32(end - 2 * cells)};
      before = shuffle(end, kWarp - 1);
    }
    if (lane_index() == 0) log = accuracy;
    lay_out_fse(space, accuracy, [&](u32 cell, u32 symbol, u32 rank) {
      states[steps[symbol].place_bias + space.cells(symbol) + rank] = (1 << accuracy) + cell;
    });
  }

  // Returns the state for the first symbol that is written, which the decoder reads last.
  DEVICE u32 start(u32 symbol) const {
    BitCounter ignored;
    return step(before(symbol), symbol, ignored);
  }

  // Returns a state from which a step leads to start(symbol).
  DEVICE u32 before(u32 symbol) const { return u16(-steps[symbol].bits_bias); }

  template <class Writer>
  DEVICE u32 step(u32 state, u32 symbol, Writer& out) const {
    Step step = steps[symbol];
    u32 bits = (state + step.bits_bias) >> 16;
    out.put(low_bits(state, bits), bits);
    return states[i32(state >> bits) + step.place_bias];
  }

  template <class Writer>
  DEVICE void end(u32 state, Writer& out) const {
    out.put(low_bits(state, log), log);
  }
};

// Normalizes the counts, so that they add up to 2^log and every symbol that occurs gets at least one cell. After
// rounding, it adds or removes one cell at a time, wherever that saves the most bits or costs the fewest.
DEVICE void fit_fse(const u32* counts, u32 total, u32 log, FseSpace& space) {
  u32 count[2], normalized[2], size = 1 << log;
  UNROLL for (u32 i = 0; i < 2; i++) {
    count[i] = counts[i * kWarp + lane_index()];
    normalized[i] = count[i] ? max((count[i] * size + total / 2) / total, 1) : 0;
  }
  NO_UNROLL for (u32 given = warp_total<Add>(normalized[0] + normalized[1]); given != size;) {
    bool adds = given < size;
    u32 bid = 0;
    UNROLL for (u32 i = 0; i < 2; i++) {
      if (normalized[i] < (adds ? 1 : 2)) continue;
      float merit = adds ? count[i] / (normalized[i] + 0.5f) : (normalized[i] - 0.5f) / count[i];
      bid = max(bid, (__builtin_bit_cast(u32, merit) & -kMaxFseSymbols) | (i * kWarp + lane_index()));
    }
    u32 winner = warp_total<Max>(bid) % kMaxFseSymbols, change = adds ? 1 : -1;
    UNROLL for (u32 i = 0; i < 2; i++) normalized[i] += winner == i * kWarp + lane_index() ? change : 0;
    given += change;
  }
  UNROLL for (u32 i = 0; i < 2; i++) space.normalized[i * kWarp + lane_index()] = normalized[i];
  warp_barrier();
}

// Estimates the bits that the symbols take if each has cells(symbol) cells.
template <class Cells>
DEVICE u32 fse_cost(const u32* counts, u32 log, Cells cells) {
  float bits = 0;
  for (u32 symbol = lane_index(); symbol < kMaxFseSymbols; symbol += kWarp)
    if (counts[symbol]) bits += counts[symbol] * (log - rough_log2(cells(symbol)));
  return warp_total<Add>(u32(bits + 0.5f));
}

// Writes the table description for the counts that fit_fse chose. One thread calls it.
DEVICE void describe_fse(const FseSpace& space, u32 log, BitWriter& out) {
  out.put(log - 5, 4);
  for (u32 symbol = 0, left = 1 << log; left > 0;) {
    // Each count is written as count + 1. Values above the remaining cells cannot occur, so the low values use one bit
    // less.
    u32 normalized = space.normalized[symbol++], value = normalized + 1, bits = highest_bit(left + 1) + 1;
    u32 short_values = (1 << bits) - 1 - (left + 1);
    if (value < short_values) {
      out.put(value, bits - 1);
    } else {
      out.put(value >= 1u << (bits - 1) ? value + short_values : value, bits);
    }
    left -= normalized;
    for (u32 zeros = 3; normalized == 0 && zeros == 3;) {
      for (zeros = 0; zeros < 3 && space.normalized[symbol] == 0; zeros++) symbol++;
      out.put(zeros, 2);
    }
  }
}

// Description holds the serialized form of an FSE table or of a Huffman code.
struct alignas(16) Description {
  u8 bytes[256];
  u32 size;

  DEVICE void clear() {
    reinterpret_cast<u64*>(bytes)[lane_index()] = 0;
    warp_barrier();
  }
};
