// Byte planes. In an array of numbers, the bytes at each place within a number have statistics of their own: a
// float's exponents are few, and its low bits random. Plane p of n holds the bytes at p, p + n, p + 2n and so on,
// so it does not matter where in a block the numbers start.
#pragma once
#include "matcher.cuh"

// A block's plane, or all of it as plane 0 of 1.
struct Plane {
  const u8* bytes;
  u32 stride, length;

  DEVICE u8 operator[](u32 i) const { return bytes[i * stride]; }
};

DEVICE u32 plane_length(u32 length, u32 plane, u32 planes) { return (length + planes - 1 - plane) / planes; }

DEVICE Plane plane_of(Text text, u32 plane, u32 planes) {
  return {reinterpret_cast<const u8*>(text.words) + plane, planes, plane_length(text.length, plane, planes)};
}

struct SurveySpace {
  u32 counts[4][256];
};

// What a sample of a block's bytes says of it.
struct Survey {
  u32 literal_price;  // sixteenths of a bit for each byte, with one code for the block
  u32 planes;         // 2 or 4 if a code for each plane is clearly better; else zero
  u32 planes_size;    // about how many bytes that would take
};

DEVICE Survey survey(Text text, SurveySpace& space, ScanSpace& scan) {
  constexpr u32 kWordsEach = 4, kShortest = 1024, kTableBytes = 64;
  static_assert(sizeof space.counts / sizeof(u32) == kMatchThreads);
  u32 me = thread_index(), words = text.length / 4, samples = min(words, kWordsEach * kMatchThreads);
  if (text.length < kShortest) return {6 * 16, 0, 0};
  space.counts[me / 256][me % 256] = 0;
  barrier();
  for (u32 i = me; i < samples; i += kMatchThreads) {
    // Runs of 32 words, spread over the block.
    u32 word = text.words[i / kWarp * kWarp * (words / samples) + i % kWarp];
    UNROLL for (u32 place = 0; place < 4; place++) atomic_add(&space.counts[place][u8(word >> 8 * place)], 1);
  }
  barrier();

  // A Huffman code spends a bit at least on each byte, unless all are the same.
  u32 place = me / 256, byte = me % 256, mine = space.counts[place][byte];
  auto price = [&](u32 count, u32 total) {
    float bits = mine && count < total ? rough_log2(float(total) / count) : 0;
    u32 sixteenths = 16 * mine * (bits > 0 && bits < 1 ? 1 : bits);
    return block_scan<Add, kMatchThreads>(scan, sixteenths).total / (4 * samples / 16);
  };
  u32 in_pair = mine + space.counts[place ^ 2][byte];
  u32 in_all = in_pair + space.counts[place ^ 1][byte] + space.counts[place ^ 3][byte];
  // In 256ths of a bit.
  u32 whole = price(in_all, 4 * samples), two = price(in_pair, 2 * samples), four = price(mine, samples);

  u32 planes = four + four / 32 < two ? 4 : 2, best = planes == 4 ? four : two;
  if (best + best / 32 >= whole) planes = 0;
  return {whole / 16, planes, text.length * best / (8 * 256) + planes * kTableBytes};
}

// Tries matches and planes as the survey suggests, and leaves the smaller result in the output. The coder's
// write(matches, planes) returns the size, and is never given both.
template <class Format, class Bench, class Coder>
DEVICE Encoded encode_best(const Bench& bench, Coder coder, Effort effort, bool may_split) {
  Survey seen = survey(bench.text, bench.core.encoder.survey, bench.core.scan);
  u32 found = bench.find_matches(Format{{seen.literal_price}}, effort), offered = may_split ? seen.planes : 0;
  constexpr u32 kIncompressible = 8 * 16 - 2;
  if (!found && !offered && seen.literal_price >= kIncompressible) return {bench.text.length, 0};

  NO_UNROLL for (u32 planes = found ? 0 : offered;; planes = offered, found = 0) {
    u32 size = coder.write(found, planes);
    // The estimate is a little low, so it must win clearly.
    if (planes == offered || seen.planes_size + seen.planes_size / 32 >= size) return {size, planes};
    barrier();
  }
}

struct JoinShared {
  u32 job_slot;
};

// Puts the planes of decoded blocks back together, in place.
DEVICE void join_batch(BATCH_ARGUMENTS) {
  constexpr u32 kWordsEach = kMaxBlock / 4 / kMatchThreads;
  for (JobQueue queue(ticket, count, shared_memory<JoinShared>().job_slot); queue.next();) {
    const Job& job = jobs[queue.index];
    u32 planes = job.planes, length = job.plain_length;
    if (job.status != kDone || planes == 0) continue;
    u8* bytes = plain + job.plain_at;
    u32 words[kWordsEach];
    UNROLL for (u32 i = 0; i < kWordsEach; i++) {
      words[i] = 0;
      UNROLL for (u32 place = 0; place < 4; place++) {
        u32 at = 4 * (i * kMatchThreads + thread_index()) + place, plane = place & (planes - 1), shift = planes / 2;
        u32 plane_start = plane * (length >> shift) + min(plane, length & (planes - 1));
        if (at < length) words[i] |= u32(bytes[plane_start + (at >> shift)]) << 8 * place;
      }
    }
    barrier();
    UNROLL for (u32 i = 0; i < kWordsEach; i++) {
      u32 word = i * kMatchThreads + thread_index();
      if (4 * word < length) reinterpret_cast<u32*>(bytes)[word] = words[i];
    }
  }
}
