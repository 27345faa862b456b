// A standard Zstandard frame for each block: one compressed block, or one for each byte plane.
#pragma once
#include "priced.cuh"
#include "zstd_sequences.cuh"

struct ZstdFormat : PricedFormat {
  DEVICE bool is_worth(u32 gain, u32 offset) const { return saves(gain, offset, 8); }

  static constexpr bool kRepeatsOffsets = true;

  // A repeat that leaves enough of the other match to be taken after it costs that one nothing.
  static DEVICE bool prefers_repeat(Match repeat, Match other) {
    u32 other_gain = gain(other.end - other.start, other.offset);
    return repeat.end <= other.start + 1 || kByteGain * (repeat.end - repeat.start) + 5 >= other_gain;
  }
};

DEVICE_TABLE Effort kZstdEfforts[] = {
    {5, 1, 2, 16},  {4, 2, 2, 16},  {4, 3, 2, 16},  {4, 5, 2, 32},  {4, 8, 2, 32},
    {4, 12, 3, 32}, {4, 16, 3, 32}, {4, 21, 3, 32}, {4, 28, 3, 32},
};

struct ZstdEncoder {
  union Space {
    SurveySpace survey;
    struct {
      LiteralsSpace literals;
      SequencesSpace sequences;
    };
  };

  static DEVICE Encoded encode(const Workbench<ZstdEncoder>& bench, u32 level, bool may_split);
};

struct ZstdCoder {
  const Workbench<ZstdEncoder>& bench;

  // Returns the size of the frame's header, which names the content's size, and no window, dictionary or checksum.
  DEVICE u32 begin() const {
    constexpr u32 kSingleSegment = 0x20, kTwoByteSize = 0x40;
    u32 length = bench.text.length;
    clear_aligned<kMatchThreads>(bench.output(), length);
    barrier();
    u64 descriptor = length < 256 ? kSingleSegment | length << 8 : kSingleSegment | kTwoByteSize | (length - 256) << 8;
    if (thread_index() == 0) put_header(bench.output(), 0, kZstdMagic | descriptor << 32);
    return length < 256 ? 6 : 7;
  }

  // Returns where the block ends: at the text's length or beyond if it does not fit.
  DEVICE u32 block(u32 at, Plane literals, u32 sequences, bool last) const {
    constexpr u32 kHeader = 3;
    ZstdEncoder::Space& space = bench.core.encoder;
    LiteralsWriter writer(literals, space.literals);
    bool coded = writer.make_code();
    if (warp_index() < kFields && sequences) make_table(Field(warp_index()), sequences, space.sequences);
    if (warp_index() == kFields && coded) describe_huffman(space.literals);
    barrier();

    u8* out = bench.output();
    u32 limit = bench.text.length, end = writer.write(out, at + kHeader, limit, bench.core.scan);
    if (end < limit)
      end = write_sequences(reinterpret_cast<const CodedSequence*>(bench.matches), sequences, out, end, limit,
                            bench.spare(), space.sequences, bench.core.scan);
    if (thread_index() == 0 && end < limit)
      put_header(out, at, last | kCompressedBlock << 1 | (end - at - kHeader) << 3);
    barrier();
    return end;
  }

  // With planes there are no matches.
  DEVICE u32 write(u32 count, u32 planes) const {
    u32 at = begin(), literals = 0;
    if (!planes)
      literals = code_sequences(bench.text, bench.matches, count, bench.spare(), bench.core.encoder.sequences,
                                bench.core.scan);
    NO_UNROLL for (u32 plane = 0; plane < max(planes, 1) && at < bench.text.length; plane++) at =
        block(at, planes ? plane_of(bench.text, plane, planes) : Plane{bench.spare(), 1, literals}, count,
              plane + 1 >= planes);
    return at;
  }
};

DEVICE Encoded ZstdEncoder::encode(const Workbench<ZstdEncoder>& bench, u32 level, bool may_split) {
  return encode_best<ZstdFormat>(bench, ZstdCoder{bench}, kZstdEfforts[level - 1], may_split);
}
