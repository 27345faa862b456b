// Fitting, describing and using a finite state entropy table. All but FseEncoder's steps are for a whole warp.
#pragma once
#include "bits.cuh"
#include "fse.cuh"

// A state is the table's size plus a cell.
struct FseEncoder {
  struct alignas(8) Step {
    u32 bits_bias;  // added to a state, it leaves the number of bits to write in the high half
    u16 first, cells;
  } steps[kMostFseSymbols];
  u16 states[1 << kLargestFseLog];  // each symbol's, side by side
  u32 log;

  DEVICE void build(FseSpace& space, u32 accuracy) {
    warp_barrier();
    for (u32 symbol = lane_index(), before = 0; symbol < kMostFseSymbols; symbol += kWarp) {
      u32 cells = space.cells(symbol), end = before + warp_scan_inclusive<Add>(cells);
      u32 most_bits = accuracy - highest_bit(cells | 1);
      steps[symbol] = {(most_bits << 16) - (cells << most_bits), u16(end - cells), u16(cells)};
      before = shuffle(end, kWarp - 1);
    }
    if (lane_index() == 0) log = accuracy;
    lay_out_fse(space, accuracy,
                [&](u32 cell, u32 symbol, u32 rank) { states[steps[symbol].first + rank] = (1 << accuracy) + cell; });
  }

  // The state for the first symbol written, which is the last read.
  DEVICE u32 start(u32 symbol) const { return states[steps[symbol].first]; }

  template <class Writer>
  DEVICE u32 step(u32 state, u32 symbol, Writer& out) const {
    Step step = steps[symbol];
    u32 bits = (state + step.bits_bias) >> 16;
    out.put(low_bits(state, bits), bits);
    return states[step.first + (state >> bits) - step.cells];
  }

  template <class Writer>
  DEVICE void end(u32 state, Writer& out) const {
    out.put(low_bits(state, log), log);
  }
};

// Shares out a table's cells, one at least to each symbol that occurs. After rounding, cells are added or taken
// one by one, where that gains most or costs least.
DEVICE void fit_fse(const u32* counts, u32 total, u32 log, FseSpace& space) {
  u32 count[2], share[2], size = 1 << log;
  UNROLL for (u32 i = 0; i < 2; i++) {
    count[i] = counts[i * kWarp + lane_index()];
    share[i] = count[i] ? max((count[i] * size + total / 2) / total, 1) : 0;
  }
  NO_UNROLL for (u32 given = warp_total<Add>(share[0] + share[1]); given != size;) {
    bool adds = given < size;
    u32 bid = 0;
    UNROLL for (u32 i = 0; i < 2; i++) {
      if (share[i] < (adds ? 1 : 2)) continue;
      float merit = adds ? count[i] / (share[i] + 0.5f) : (share[i] - 0.5f) / count[i];
      bid = max(bid, (__builtin_bit_cast(u32, merit) & -kMostFseSymbols) | (i * kWarp + lane_index()));
    }
    u32 winner = warp_total<Max>(bid) % kMostFseSymbols, change = adds ? 1 : -1;
    UNROLL for (u32 i = 0; i < 2; i++) share[i] += winner == i * kWarp + lane_index() ? change : 0;
    given += change;
  }
  UNROLL for (u32 i = 0; i < 2; i++) space.share[i * kWarp + lane_index()] = share[i];
  warp_barrier();
}

// About how many bits the symbols take with the given number of cells each.
template <class Cells>
DEVICE u32 fse_cost(const u32* counts, u32 log, Cells cells) {
  float bits = 0;
  for (u32 symbol = lane_index(); symbol < kMostFseSymbols; symbol += kWarp)
    if (counts[symbol]) bits += counts[symbol] * (log - rough_log2(cells(symbol)));
  return warp_total<Add>(u32(bits + 0.5f));
}

// For one thread. It writes the description of what fit_fse made.
DEVICE void describe_fse(const FseSpace& space, u32 log, BitWriter& out) {
  out.put(log - 5, 4);
  for (u32 symbol = 0, left = 1 << log; left > 0;) {
    // A value is the share plus one. Those that cannot occur leave room for the low ones to be a bit shorter.
    u32 share = space.share[symbol++], value = share + 1, bits = highest_bit(left + 1) + 1;
    u32 short_values = (1 << bits) - 1 - (left + 1);
    if (value < short_values) {
      out.put(value, bits - 1);
    } else {
      out.put(value >= 1u << (bits - 1) ? value + short_values : value, bits);
    }
    left -= share;
    for (u32 zeros = 3; share == 0 && zeros == 3;) {
      for (zeros = 0; zeros < 3 && space.share[symbol] == 0; zeros++) symbol++;
      out.put(zeros, 2);
    }
  }
}

// Room for a table's description, or for a Huffman code's.
struct alignas(16) Description {
  u8 bytes[256];
  u32 size;

  DEVICE void clear() {
    reinterpret_cast<u64*>(bytes)[lane_index()] = 0;
    warp_barrier();
  }
};
