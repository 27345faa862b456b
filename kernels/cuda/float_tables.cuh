// Turns the counts of a block's symbols into the frequency tables of a float payload. One warp works on each table.
#pragma once
#include "float_format.cuh"
#include "scan.cuh"

// An encoder's entry is start | frequency << 16, or zero for a symbol that does not occur.
DEVICE u32 frequency_of(u32 entry) { return entry >> 16; }

// Multiplying by this and dropping 32 bits divides by the frequency. The quotient is exact, or one too low.
DEVICE u32 inverse_of(u32 entry) { return ~0u / max(frequency_of(entry), 1); }

// Replaces counts with entries, and returns the number of bits in which those code the elements. The whole warp must
// call it.
template <bool Delta>
DEVICE u32 make_table(u32* table, const FloatLayout& layout) {
  constexpr u32 kEach = (Delta ? kDeltaSymbols : kFloatSymbols) / kWarp;
  u32 first = kEach * lane_index(), counts[kEach], sum = 0;
  UNROLL for (u32 i = 0; i < kEach; i++) sum += counts[i] = table[first + i];
  u32 total = warp_total<Add>(sum);
  if (total == 0) {
    if (lane_index() == 0) table[0] = kSlots << 16;
    return 0;
  }

  // A rare symbol gets one slot. The others share the rest, and are so common that rounding leaves each at least one.
  auto is_rare = [&](u32 count) { return count > 0 && count * (kSlots - kFloatSymbols) < total; };
  u32 my_rare = 0, my_common = 0;
  UNROLL for (u32 i = 0; i < kEach; i++) {
    my_rare += is_rare(counts[i]);
    my_common += is_rare(counts[i]) ? 0 : counts[i];
  }
  u32 rare = warp_scan_inclusive<Add>(my_rare), common = warp_scan_inclusive<Add>(my_common);
  u32 shared_slots = kSlots - shuffle(rare, kWarp - 1), all_common = shuffle(common, kWarp - 1);
  rare -= my_rare, common -= my_common;

  auto slots_so_far = [&] { return rare + common * shared_slots / all_common; };
  u32 start = slots_so_far();
  float bits = 0;
  UNROLL for (u32 i = 0; i < kEach; i++) {
    if (counts[i] == 0) continue;
    is_rare(counts[i]) ? rare++ : common += counts[i];
    u32 frequency = slots_so_far() - start;
    table[first + i] = start | frequency << 16;
    start += frequency;
    bits += counts[i] * (kSlotBits - rough_log2(frequency) + layout.raw_bits<Delta>(first + i));
  }
  return warp_total<Add>(bits > 0 ? bits : 0);
}

// Returns the size of a table in the payload, and writes it unless `out` is null. The whole warp must call it, after
// the entries are visible to all its lanes.
DEVICE u32 write_table(const u32* table, u32 symbols, u8* out) {
  u32 size = 0, next = 0;  // `next` follows the last symbol that the rows before have listed
  NO_UNROLL for (u32 row = 0; row < symbols; row += kWarp) {
    u32 symbol = row + lane_index(), frequency = frequency_of(table[symbol]);
    u32 listed = ballot(frequency), below = listed & lanes_below();
    u32 skipped = symbol - (below ? row + highest_bit(below) + 1 : next);
    u32 mine = frequency ? (skipped ? 2 : 0) + (frequency < 128 ? 1 : 2) : 0, through = warp_scan_inclusive<Add>(mine);
    if (out && frequency) {
      u8* to = out + size + through - mine;
      if (skipped) *to++ = 0, *to++ = skipped;
      if (frequency >= 128) *to++ = frequency | 128, frequency >>= 7;
      *to = frequency;
    }
    size += shuffle(through, kWarp - 1);
    if (listed) next = row + highest_bit(listed) + 1;
  }
  return size;
}
