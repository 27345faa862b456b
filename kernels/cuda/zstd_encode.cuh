// Encodes each block as a standard Zstandard frame. The frame has one compressed block, or one for each byte plane.
#pragma once
#include "priced.cuh"
#include "zstd_sequences.cuh"

struct ZstdFormat : PricedFormat {
  static DEVICE u32 price(u32 offset) { return (highest_bit(offset) + 9) * kBit; }
  static constexpr u32 kRunPrice = 3 * kBit;

  static constexpr bool kRepeatsOffsets = true;

  // Chooses a repeat offset if it gains about as much.
  static DEVICE bool prefers_repeat(Choice repeat, Choice other) {
    return kByteGain * (repeat.end - repeat.start) + 3 >= gain(other.end - other.start, other.offset);
  }
};

DEVICE_TABLE Effort kZstdEfforts[] = {
    {4, 1, 8, 16, false, 1},  {4, 1, 8, 16, false, 2},  {4, 2, 8, 16, false, 2},
    {4, 3, 16, 32, false, 2}, {4, 5, 16, 48, false, 2}, {4, 6, 16, 64, true, 3},
    {4, 10, 16, 64, true, 3}, {4, 15, 16, 64, true, 3}, {4, 21, 16, 128, true, 3},
};

struct ZstdEncoder {
  union Space {
    SampleSpace sample;
    struct {
      LiteralsSpace literals;
      SequencesSpace sequences;
    };
  };

  static DEVICE Encoded encode(const EncodeContext<ZstdEncoder>& context, u32 level, bool may_split);
};

struct ZstdCoder {
  const EncodeContext<ZstdEncoder>& context;
  bool small_tables;  // FSE states converge twice as fast in them, for a tenth of a percent in size

  // Writes the frame's header and returns its size. The header has the content size, and no window, dictionary or
  // checksum.
  DEVICE u32 begin() const {
    constexpr u32 kSingleSegment = 0x20, kTwoByteSize = 0x40;
    u32 length = context.text.length;
    clear_aligned<kMatchThreads>(context.output(), length);
    barrier();
    u64 descriptor = length < 256 ? kSingleSegment | length << 8 : kSingleSegment | kTwoByteSize | (length - 256) << 8;
    if (thread_index() == 0) put_header(context.output(), 0, kZstdMagic | descriptor << 32);
    return length < 256 ? 6 : 7;
  }

  // Writes one compressed block, and returns its end. The result is at least the input's length if the block does not
  // fit.
  DEVICE u32 block(u32 at, Plane literals, u32 sequences, bool last) const {
    constexpr u32 kHeader = 3;
    ZstdEncoder::Space& space = context.core.encoder;
    LiteralsWriter writer(literals, space.literals);
    bool coded = writer.make_code();
    if (warp_index() < kFields && sequences) make_table(Field(warp_index()), sequences, small_tables, space.sequences);
    if (warp_index() == kFields && coded) describe_huffman(space.literals);
    barrier();

    u8* out = context.output();
    u32 limit = context.text.length, end = writer.write(out, at + kHeader, limit, context.core.scan);
    if (end < limit)
      end = write_sequences(reinterpret_cast<const CodedSequence*>(context.matches), sequences, out, end, limit,
                            context.temporary(), space.sequences, context.core.scan);
    if (thread_index() == 0 && end < limit)
      put_header(out, at, last | kCompressedBlock << 1 | (end - at - kHeader) << 3);
    barrier();
    return end;
  }

  // Writes the frame and returns its size. `count` is the number of matches, which must be zero if there are planes.
  DEVICE u32 write(u32 count, u32 planes) const {
    u32 at = begin(), literals = 0;
    if (!planes)
      literals = code_sequences(context.text, context.matches, count, context.temporary(),
                                context.core.encoder.sequences, context.core.scan);
    NO_UNROLL for (u32 plane = 0; plane < max(planes, 1) && at < context.text.length; plane++) at =
        block(at, planes ? plane_of(context.text, plane, planes) : Plane{context.temporary(), 1, literals}, count,
              plane + 1 >= planes);
    return at;
  }
};

DEVICE Encoded ZstdEncoder::encode(const EncodeContext<ZstdEncoder>& context, u32 level, bool may_split) {
  return encode_best<ZstdFormat>(context, ZstdCoder{context, level <= 4}, kZstdEfforts[level - 1], may_split);
}
