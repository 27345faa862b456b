// Encodes each block as a raw DEFLATE stream. The stream has one DEFLATE block with dynamic codes, or one for each byte
// plane. Each thread writes the symbols that start in its stripe.
#pragma once
#include "bits.cuh"
#include "deflate_format.cuh"
#include "huffman.cuh"
#include "planes.cuh"
#include "priced.cuh"

struct DeflateFormat : PricedFormat {
  static constexpr u32 kWindow = kDeflateWindow;
  static DEVICE u32 price(u32 offset) { return (highest_bit(offset) + 7) * kBit; }
  static constexpr u32 kRunPrice = 0;
  static constexpr bool kRepeatsOffsets = false;
};

DEVICE_TABLE Effort kDeflateEfforts[] = {
    {4, 1, 8, 16, false, 2},  {4, 3, 8, 16, false, 2},  {3, 6, 16, 32, false, 2},
    {3, 8, 16, 32, true, 2},  {3, 14, 16, 48, true, 2}, {3, 22, 16, 64, true, 3},
    {3, 36, 16, 64, true, 3}, {3, 56, 16, 64, true, 3}, {3, 96, 16, 128, true, 3},
};

// The arrays below hold three alphabets, one after another: literals and lengths, distances, and code lengths.
constexpr u32 kDistancesAt = kLiteralSymbols, kLengthsAt = kDistancesAt + kDistanceSymbols,
              kAllSymbols = kLengthsAt + kLengthSymbols;

struct DeflateCodes {
  u32 counts[kAllSymbols];
  u8 lengths[kAllSymbols];
  Code codes[kAllSymbols];
  HuffmanSpace huffman;
  u16 runs[kLengthsAt];  // the header's symbols in the low byte, and their extra bits in the high byte
  u32 run_count, literal_symbols;
};

struct DeflateEncoder {
  union Space {
    SampleSpace sample;
    DeflateCodes codes;
  };

  static DEVICE Encoded encode(const EncodeContext<DeflateEncoder>& context, u32 level, bool may_split);
};

// Calls each(symbol, extra, extra_bits) for the symbols of this thread's stripe. `index` is the first match that ends
// after the start of the stripe.
template <class Each>
DEVICE void each_symbol(Plane bytes, const Match* matches, u32 count, u32 index, Each each) {
  u32 begin = thread_index() * kStripe, stop = min(begin + kStripe, bytes.length);
  NO_UNROLL for (u32 at = begin; at < stop; index++) {
    Match match = index < count ? matches[index] : Match{};
    NO_UNROLL for (u32 run_end = index < count ? min(match.start, stop) : stop; at < run_end; at++)
        each(bytes[at], 0, 0);
    if (at == stop) break;

    // A match longer than kDeflateMaxMatch is written in pieces. The second-to-last piece is shortened if the last
    // would otherwise be below kDeflateMinMatch.
    u32 piece = match.start + divide_up(at - match.start, kDeflateMaxMatch) * kDeflateMaxMatch;
    if (piece < min(stop, match.end)) {
      u32 last_start = match.end - kDeflateMinMatch, next = piece + kDeflateMaxMatch;
      u32 length = (next < match.end ? min(next, last_start) : match.end) - min(piece, last_start);
      u32 value = length - kDeflateMinMatch, distance = match.offset - 1;
      u32 bits = length == kDeflateMaxMatch ? 0 : LengthRanges::extra_bits_of_value(value);
      each(length == kDeflateMaxMatch ? kLiteralSymbols - 1 : kFirstLength + LengthRanges::symbol(value),
           low_bits(value, bits), bits);
      bits = DistanceRanges::extra_bits_of_value(distance);
      each(kDistancesAt + DistanceRanges::symbol(distance), low_bits(distance, bits), bits);
    }
    at = match.end;
  }
  if (thread_index() == kMatchThreads - 1) each(kEndOfBlock, 0, 0);
}

// Builds the Huffman code of the alphabet that starts at `first`. Every thread must call it. It ends in a barrier.
template <u32 MaxCodeLength>
DEVICE void make_deflate_code(DeflateCodes& space, u32 first, u32 symbols) {
  u32 me = thread_index(), *counts = space.counts + first;
  // Some decoders accept only complete codes, and a complete code has at least two symbols.
  if (barrier_count(me < symbols && counts[me]) < 2 && me < 2) counts[me]++;
  barrier();
  u8* lengths = space.lengths + first;
  huffman_lengths<MaxCodeLength>(counts, symbols, space.huffman, lengths);
  if (me < symbols)
    space.codes[first + me] = {reversed(canonical_code(lengths, symbols, me, CodeOrder::kShortFirst), lengths[me]) |
                               u32(lengths[me]) << 16};
  barrier();
}

// Run-length encodes the code lengths for the header, and counts the resulting symbols. One thread calls it.
DEVICE void find_length_runs(DeflateCodes& space) {
  u32 literal_symbols = kLiteralSymbols, count = 0;
  while (space.lengths[literal_symbols - 1] == 0) literal_symbols--;
  u32 total = literal_symbols + kDistanceSymbols;
  auto length = [&](u32 i) { return space.lengths[i < literal_symbols ? i : i - literal_symbols + kDistancesAt]; };
  NO_UNROLL for (u32 i = 0, previous = ~0u; i < total;) {
    u32 value = length(i), run = 1, symbol = value, max_run = value == 0 ? 138 : value == previous ? 6 : 1;
    while (run < max_run && i + run < total && length(i + run) == value) run++;
    if (run >= 3) symbol = value ? kRepeatPrevious : run < min_run(kManyZeros) ? kFewZeros : kManyZeros;
    space.runs[count++] = symbol | (run >= 3 ? run - min_run(symbol) : 0) << 8;
    space.counts[kLengthsAt + symbol]++;
    i += run >= 3 ? run : 1, previous = value;
  }
  space.run_count = count, space.literal_symbols = literal_symbols;
}

struct DeflateCoder {
  const EncodeContext<DeflateEncoder>& context;

  // Writes one DEFLATE block, and returns the bit position of its end. If the output would be longer than the input, it
  // writes nothing.
  DEVICE u32 block(u32 bit, Plane bytes, u32 count, bool last) const {
    DeflateCodes& space = context.core.encoder.codes;
    u32 me = thread_index();
    u32 index = count_below(count, me * kStripe + 1, [&](u32 i) { return context.matches[i].end; });
    if (me < kAllSymbols) space.counts[me] = 0;
    barrier();
    each_symbol(bytes, context.matches, count, index,
                [&](u32 symbol, u32, u32) { atomic_add(&space.counts[symbol], 1); });
    barrier();
    NO_UNROLL for (u32 first = 0; first <= kDistancesAt; first += kDistancesAt)
        make_deflate_code<kDeflateMaxCodeLength>(space, first, first ? kDistanceSymbols : kLiteralSymbols);
    if (me == 0) find_length_runs(space);
    barrier();
    make_deflate_code<kMaxLengthCodeLength>(space, kLengthsAt, kLengthSymbols);

    auto put = [&](auto& writer, u32 symbol, u32 extra, u32 extra_bits) {
      Code code = space.codes[symbol];
      writer.put(code.bits() | extra << code.length(), code.length() + extra_bits);
    };
    auto put_header = [&](auto& writer) {
      if (me == 0) {
        writer.put(last | kDynamicBlock << 1 | (space.literal_symbols - kFirstLength) << 3 |
                       (kDistanceSymbols - 1) << 8 | (kLengthSymbols - 4) << 13,
                   17);
        for (u32 symbol : kLengthSymbolOrder) writer.put(space.lengths[kLengthsAt + symbol], 3);
      }
      if (me < space.run_count)
        put(writer, kLengthsAt + u8(space.runs[me]), space.runs[me] >> 8, run_bits(u8(space.runs[me])));
    };
    auto put_body = [&](auto& writer) {
      each_symbol(bytes, context.matches, count, index,
                  [&](u32 symbol, u32 extra, u32 bits) { put(writer, symbol, extra, bits); });
    };
    BitCounter header_counter, body_counter;
    put_header(header_counter), put_body(body_counter);
    Scanned header = block_scan<Add, kMatchThreads>(context.core.scan, header_counter.bits);
    Scanned body = block_scan<Add, kMatchThreads>(context.core.scan, body_counter.bits);
    u32 end = bit + header.total + body.total;
    if (end <= 8 * context.text.length) {
      BitWriter header_writer(context.output(), bit + header.before),
          body_writer(context.output(), bit + header.total + body.before);
      put_header(header_writer), header_writer.finish();
      put_body(body_writer), body_writer.finish();
    }
    barrier();
    return end;
  }

  // Writes the stream and returns its size. `count` is the number of matches, which must be zero if there are planes.
  DEVICE u32 write(u32 count, u32 planes) const {
    clear_aligned<kMatchThreads>(context.output(), context.text.length);
    u32 bit = 0, blocks = max(planes, 1);
    NO_UNROLL for (u32 i = 0; i < blocks; i++) bit =
        block(bit, plane_of(context.text, i, blocks), count, i + 1 == blocks);
    return divide_up(bit, 8);
  }
};

DEVICE Encoded DeflateEncoder::encode(const EncodeContext<DeflateEncoder>& context, u32 level, bool may_split) {
  return encode_best<DeflateFormat>(context, DeflateCoder{context}, kDeflateEfforts[level - 1], may_split);
}
