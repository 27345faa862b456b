// Encodes the LZ4 block format, with one thread for each sequence.
#pragma once
#include "matcher.cuh"

struct Lz4Format {
  static constexpr u32 kMinMatch = 4, kWindow = kMaxBlock;
  // The format keeps matches away from the end: none starts in the last 11 bytes, or covers the last 5.
  static DEVICE u32 starts_below(u32 length) { return saturating_sub(length, 11); }
  static DEVICE u32 match_limit(u32 length) { return saturating_sub(length, 5); }
  static DEVICE u32 gain(u32 length, u32) { return length; }
  static DEVICE u32 literal_price() { return 8 * kBit; }
  static DEVICE u32 price(u32) { return 24 * kBit; }
  static constexpr u32 kRunPrice = 0, kWaitingPrice = 0;
  static constexpr bool kRepeatsOffsets = false;
};

DEVICE_TABLE Effort kLz4Efforts[] = {
    {4, 1, 8, 16, false, 1}, {4, 1, 8, 16, false, 2},  {4, 2, 8, 16, false, 2},
    {4, 3, 8, 16, false, 2}, {4, 4, 16, 32, false, 2}, {4, 4, 16, 48, true, 2},
    {4, 8, 16, 64, true, 3}, {4, 20, 16, 64, true, 3}, {4, 48, 16, 128, true, 3},
};

// Returns the number of extension bytes. A length of 15 or more continues after the token, in bytes of up to 255.
DEVICE u32 lz4_extension_size(u32 length) { return (length + 240) / 255; }

DEVICE u32 lz4_put_extension(u8* out, u32 at, u32 length) {
  if (length < 15) return at;
  NO_UNROLL for (length -= 15; length >= 255; length -= 255) out[at++] = 255;
  out[at] = length;
  return at + 1;
}

// Returns the size written. If the output will not be smaller than the input, it stops and returns text.length or more.
DEVICE u32 lz4_put_sequences(Text text, const Match* matches, u32 count, ScanSpace& scan, u8* out) {
  u32 size = 0;
  // The sequence after the last match has only literals.
  for (u32 first = 0; first <= count; first += kMatchThreads) {
    u32 index = first + thread_index(), from = 0, literals = 0, match_code = 0, offset = 0, bytes = 0;
    if (index <= count) {
      from = index ? matches[index - 1].end : 0;
      literals = text.length - from;
      if (index < count) {
        Match match = matches[index];
        literals = match.start - from, match_code = match.end - match.start - Lz4Format::kMinMatch,
        offset = match.offset;
        bytes = 2 + lz4_extension_size(match_code);
      }
      bytes += 1 + lz4_extension_size(literals) + literals;
    }

    Scanned place = block_scan<Add, kMatchThreads>(scan, bytes);
    u32 at = size + place.before;
    size += place.total;
    if (size >= text.length) break;

    if (index <= count) {
      out[at] = min(literals, 15) << 4 | min(match_code, 15);
      at = lz4_put_extension(out, at + 1, literals);
    }
    copy_literals(text, from, literals, out, at);
    if (index < count) {
      at += literals;
      out[at] = offset, out[at + 1] = offset >> 8;
      lz4_put_extension(out, at + 2, match_code);
    }
  }
  return size;
}

struct Lz4Encoder {
  struct Space {};

  static DEVICE Encoded encode(const EncodeContext<Lz4Encoder>& context, u32 level, bool) {
    u32 found = context.find_matches(Lz4Format{}, kLz4Efforts[level - 1]);
    return {lz4_put_sequences(context.text, context.matches, found, context.core.scan, context.output()), 0};
  }
};
