// Decodes any raw DEFLATE stream, whoever wrote it, and is safe on any bytes.
#pragma once
#include "deflate_format.cuh"
#include "rounds.cuh"

// A canonical Huffman code. Short codes are found in a table, and the others by their length.
template <u32 TableBits, u32 MostSymbols>
struct DeflateTable {
  static constexpr u32 kInvalid = 0x1FF;

  u16 cells[1 << TableBits];  // a length in the low four bits, and the symbol above; zero for a longer code
  u16 sorted[MostSymbols];    // the symbols in the order of their codes
  // For each length: the code after its last, as 15 bits, and how many codes are that long or shorter.
  u16 code_end[kDeflateLongestCode + 1], sorted_end[kDeflateLongestCode + 1];

  // For one warp. As in zlib, a code may be incomplete only if none of it is longer than one bit.
  DEVICE bool build(const u8* lengths, u32 symbols) {
    u32 lane = lane_index(), placed = 0, code = 0;
    NO_UNROLL for (u32 length = 1; length <= kDeflateLongestCode; length++) {
      NO_UNROLL for (u32 first = 0; first < symbols; first += kWarp) {
        bool mine = first + lane < symbols && lengths[first + lane] == length;
        u32 lanes = ballot(mine);
        if (mine) sorted[placed + bit_count(lanes & lanes_below())] = first + lane;
        placed += bit_count(lanes), code += bit_count(lanes) << (kDeflateLongestCode - length);
      }
      if (lane == 0) code_end[length] = code, sorted_end[length] = placed;
    }
    warp_barrier();
    if (code != 1 << kDeflateLongestCode && (placed > 1 || placed != sorted_end[1])) return false;
    for (u32 bits = lane; bits < 1 << TableBits; bits += kWarp) cells[bits] = search(bits, 1, TableBits);
    warp_barrier();
    return true;
  }

  DEVICE u32 search(u32 bits, u32 shortest, u32 longest) const {
    u32 code = reversed(bits, 32) >> (32 - kDeflateLongestCode);
    NO_UNROLL for (u32 length = shortest; length <= longest; length++) {
      if (code < code_end[length])
        return length |
               sorted[sorted_end[length] - 1 - ((code_end[length] - 1 - code) >> (kDeflateLongestCode - length))] << 4;
    }
    return 0;
  }

  // Returns the symbol that the bits start with, and takes its code off them.
  DEVICE u32 read(u64& bits, u32& position) const {
    u32 cell = cells[low_bits(bits, TableBits)];
    if (cell == 0 && (cell = search(bits, TableBits + 1, kDeflateLongestCode)) == 0) return kInvalid;
    bits >>= cell & 15, position += cell & 15;
    return cell >> 4;
  }
};

struct DeflateDecoder {
  static constexpr u32 kFixedLiterals = 288, kFixedDistances = 32, kRoundLiterals = 4096;

  enum Outcome : u32 { kMore, kBlockEnds, kBroken };

  struct Shared {
    RoundSpace round;
    u8 literals[kRoundLiterals];
    u8 lengths[kFixedLiterals + kFixedDistances];
    DeflateTable<10, kFixedLiterals> literal_code;
    DeflateTable<8, kFixedDistances> distance_code;  // and before that, the code of the lengths

    // What the reading thread tells the others.
    u32 bit, count;
    Outcome outcome;
    u32 job_slot;
  };

  Bits stream;
  u32 length;
  Output out;
  Shared& shared;
  u32 reader;

  DEVICE bool run() {
    u32 bit = 0;
    bool has_fixed_codes = false;
    NO_UNROLL for (bool last = false; !last;) {
      if (bit + 3 > 8 * length) return false;
      u32 type = stream.peek(bit + 1, 2);
      last = stream.peek(bit, 1), bit += 3;
      if (type == kStoredBlock) {
        u32 at = divide_up(bit, 8) + 4, sizes = stream.peek32(8 * (at - 4)), size = u16(sizes);
        if (size != u16(~sizes >> 16) || at + size > length) return false;
        if (!out.append(reinterpret_cast<const u8*>(stream.words) + at, size)) return false;
        bit = 8 * (at + size);
        continue;
      }
      if (type > kDynamicBlock) return false;
      if (type == kDynamicBlock || !has_fixed_codes) {
        barrier();
        if (barrier_any(warp_index() == reader && !read_codes(type, bit))) return false;
        bit = shared.bit, has_fixed_codes = type == kFixedBlock;
      }
      if (!play_block(bit)) return false;
    }
    return divide_up(bit, 8) == length;
  }

  // For one warp, whose lanes all read the same bits.
  DEVICE bool read_codes(u32 type, u32 bit) const {
    u32 lane = lane_index(), literals = kFixedLiterals, distances = kFixedDistances;
    u8* lengths = shared.lengths;
    if (type == kFixedBlock) {
      for (u32 i = lane; i < literals + distances; i += kWarp)
        lengths[i] = i < 144 ? 8 : i < 256 ? 9 : i < 280 ? 7 : i < literals ? 8 : 5;
    } else {
      literals = kFirstLength + stream.peek(bit, 5), distances = 1 + stream.peek(bit + 5, 5);
      u32 listed = 4 + stream.peek(bit + 10, 4);
      if (lane < kLengthSymbols)
        lengths[kLengthSymbolOrder[lane]] = lane < listed ? stream.peek(bit + 14 + 3 * lane, 3) : 0;
      bit += 14 + 3 * listed;
      warp_barrier();
      if (literals > kLiteralSymbols || distances > kDistanceSymbols ||
          !shared.distance_code.build(lengths, kLengthSymbols))
        return false;
      NO_UNROLL for (u32 i = 0, value = 0; i < literals + distances;) {
        u64 bits = stream.peek32(bit);
        u32 symbol = shared.distance_code.read(bits, bit), run = 1;
        if (symbol >= kLengthSymbols || (symbol == kRepeatPrevious && i == 0)) return false;
        if (symbol >= kRepeatPrevious) run = shortest_run(symbol) + low_bits(bits, run_bits(symbol));
        if (symbol != kRepeatPrevious) value = symbol < kRepeatPrevious ? symbol : 0;
        if ((bit += run_bits(symbol)) > 8 * length || i + run > literals + distances) return false;
        for (u32 j = lane; j < run; j += kWarp) lengths[i + j] = value;
        i += run;
      }
    }
    warp_barrier();
    if (lane == 0) shared.bit = bit;
    return shared.literal_code.build(lengths, literals) && shared.distance_code.build(lengths + literals, distances);
  }

  DEVICE bool play_block(u32& bit) {
    NO_UNROLL for (Outcome outcome = kMore; outcome == kMore;) {
      load_window(shared.round, stream, length, bit / 32);
      if (thread_index() == reader * kWarp) read_round(bit);
      barrier();
      bit = shared.bit, outcome = shared.outcome;
      if (outcome == kBroken || bit > 8 * length) return false;

      RawSequence mine[kRoundShare];
      UNROLL for (u32 i = 0; i < kRoundShare; i++) {
        u32 index = thread_index() * kRoundShare + i;
        u64 note = index < shared.count ? shared.round.read[index] : 0;
        mine[i] = {u16(note), u16(note >> 16), u32(note >> 32)};
      }
      const u8* literals = shared.literals;
      u32 literals_left = kRoundLiterals;
      if (!out.play(mine, literals, literals_left)) return false;
    }
    return true;
  }

  // The serial part. It stops at the block's end, the window's, or when the round is full.
  DEVICE void read_round(u32 start) const {
    Bits window{shared.round.window};
    u32 bit = start % 32, count = 0, literals = 0, listed_literals = 0;
    Outcome outcome = kMore;
    NO_UNROLL while (bit < 32 * kWindowWords && count < kRoundSequences - 1 && literals < kRoundLiterals - 1) {
      // Enough for a literal and then a match, with all its fields at their longest.
      u64 bits = window.peek64(bit);
      u32 symbol = shared.literal_code.read(bits, bit);
      if (symbol < kEndOfBlock) {
        shared.literals[literals++] = symbol;
        if ((symbol = shared.literal_code.read(bits, bit)) < kEndOfBlock) {
          shared.literals[literals++] = symbol;
          continue;
        }
      }
      if (symbol == kEndOfBlock || symbol >= kLiteralSymbols) {
        outcome = symbol == kEndOfBlock ? kBlockEnds : kBroken;
        break;
      }
      u32 extra_bits = 0, match_length = kDeflateMaxMatch;
      if (symbol != kLiteralSymbols - 1) {
        extra_bits = LengthRanges::extra_bits(symbol - kFirstLength);
        match_length = kDeflateMinMatch + LengthRanges::base(symbol - kFirstLength) + low_bits(bits, extra_bits);
      }
      bits >>= extra_bits, bit += extra_bits;
      if ((symbol = shared.distance_code.read(bits, bit)) >= kDistanceSymbols) {
        outcome = kBroken;
        break;
      }
      extra_bits = DistanceRanges::extra_bits(symbol), bit += extra_bits;
      u32 distance = 1 + DistanceRanges::base(symbol) + low_bits(bits, extra_bits);
      shared.round.read[count++] = (literals - listed_literals) | match_length << 16 | u64(distance) << 32;
      listed_literals = literals;
    }
    shared.round.read[count++] = literals - listed_literals;
    shared.bit = start / 32 * 32 + bit, shared.count = count, shared.outcome = outcome;
  }
};
