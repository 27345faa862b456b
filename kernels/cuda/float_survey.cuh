// Finds out whether a block is an array of floats, and of which width and alignment. Nothing here affects correctness:
// any layout can encode any block.
#pragma once
#include "float_format.cuh"
#include "scan.cuh"

constexpr u32 kFloatThreads = 64;
constexpr u32 kMinFloatBytes = 2048;

// In each table, the first index is a position modulo four at which a word of the sample starts.
struct FloatSampleSpace {
  u32 symbols[4][kFloatSymbols];  // of the element that ends with the word
  u32 top_bytes[4][256];
  u32 used_bits[4];
  // The entropy of the sample, in bits. Position 0 of `two` is for the words at 0 and 2, and `one` is for all bytes.
  struct {
    u32 four[4], two[2], one, planes;
  } bits;
};

struct FloatGuess {
  FloatLayout layout;
  u32 size, planes_size;  // the estimated payloads, with this layout and with Huffman codes for four byte planes
};

DEVICE float entropy_bits(u32 count, u32 total) { return count ? count * rough_log2(float(total) / count) : 0; }

DEVICE void add_entropies(FloatSampleSpace& space, u32 samples) {
  auto add = [&](u32& sum, auto bits_of) {
    float mine = 0;
    UNROLL for (u32 i = 0; i < 256; i += kFloatThreads) mine += bits_of(i + thread_index());
    u32 total = warp_total<Add>(mine + 0.5f);
    if (lane_index() == 0) atomic_add(&sum, total);
  };
  const auto &symbols = space.symbols, &bytes = space.top_bytes;
  NO_UNROLL for (u32 lead = 0; lead < 4; lead++) {
    add(space.bits.four[lead], [&](u32 i) { return entropy_bits(symbols[lead][i], samples); });
    add(space.bits.planes, [&](u32 i) {
      // A Huffman code uses at least one bit for each byte, unless all bytes are the same.
      u32 count = bytes[lead][i];
      return count < samples && 2 * count > samples ? count : entropy_bits(count, samples);
    });
    if (lead < 2)
      add(space.bits.two[lead],
          [&](u32 i) { return entropy_bits(symbols[lead][i] + symbols[lead + 2][i], 2 * samples); });
  }
  add(space.bits.one,
      [&](u32 i) { return entropy_bits(bytes[0][i] + bytes[1][i] + bytes[2][i] + bytes[3][i], 4 * samples); });
}

// Estimates each layout from a sample, and returns the best. Every thread must call it.
DEVICE FloatGuess guess_floats(const u8* bytes, u32 length, FloatSampleSpace& space) {
  constexpr u32 kMaxRuns = 64;
  u32 words = length / 4 - 1, runs = min(words / kWarp, kMaxRuns), samples = runs * kWarp, used[4] = {};
  clear_aligned<kFloatThreads>(&space, sizeof space);
  barrier();
  auto load = [&](u32 run) {
    const u32* pair = reinterpret_cast<const u32*>(bytes) + run * words / runs + lane_index();
    return pair[0] | u64(pair[1]) << 32;
  };
  for_each_loaded<8>(warp_index(), runs, kFloatThreads / kWarp, load, [&](u32, u64 pair) {
    UNROLL for (u32 lead = 0; lead < 4; lead++) {
      u32 word = pair >> 8 * lead;
      atomic_add(&space.symbols[lead][u8(word >> 23)], 1);
      atomic_add(&space.top_bytes[lead][word >> 24], 1);
      used[lead] |= word;
    }
  });
  UNROLL for (u32 lead = 0; lead < 4; lead++) {
    u32 all = warp_total<Or>(used[lead]);
    if (lane_index() == 0) atomic_or(&space.used_bits[lead], all);
  }
  barrier();
  add_entropies(space, samples);
  barrier();

  FloatLayout best{1};
  u32 best_bits = space.bits.one;
  auto consider = [&](FloatLayout layout, u32 used_bits, u32 symbol_bits) {
    layout.drop_unused_bits(used_bits);
    u32 bits = symbol_bits + 4 / layout.width * samples * layout.raw_bits<false>(0);
    if (bits < best_bits) best = layout, best_bits = bits;
  };
  UNROLL for (u32 lead = 0; lead < 2; lead++) {
    consider({2, lead}, (space.used_bits[lead] | space.used_bits[lead + 2]) >> 16, space.bits.two[lead]);
  }
  UNROLL for (u32 lead = 0; lead < 4; lead++) consider({4, lead}, space.used_bits[lead], space.bits.four[lead]);
  float scale = float(length) / (32 * samples);
  return {best, u32(best_bits * scale), u32(space.bits.planes * scale)};
}

// Chooses a delta's contexts, so that they cover all exponents of the sample but the rarest and zero. Every thread
// must call it.
DEVICE void choose_contexts(FloatLayout& layout, const FloatSampleSpace& space, ScanSpace& scan) {
  constexpr u32 kEach = kFloatSymbols / kFloatThreads, kRare = 200;
  u32 counts[kEach] = {}, mine = 0;
  UNROLL for (u32 i = 0; i < kEach; i++) {
    u32 key = kEach * thread_index() + i;
    for (u32 lead = layout.lead; lead < 4 && key > 0; lead += layout.width) {
      if (layout.width > 1) counts[i] += space.symbols[lead][key];
      if (layout.width == 1 && key < 128) counts[i] += space.top_bytes[lead][key] + space.top_bytes[lead][key + 128];
    }
    mine += counts[i];
  }
  auto [through, total] = block_scan<Add, kFloatThreads>(scan, mine);
  u32 lowest = 0, highest = 0;
  UNROLL for (u32 i = 0; i < kEach; i++) {
    through += counts[i];
    lowest += barrier_count(through * kRare < total);
    highest += barrier_count(through < total - total / kRare);
  }
  u32 coarser = 0;
  while ((highest >> coarser) - (lowest >> coarser) >= kMaxContexts) coarser++;
  layout.key_shift = layout.bits_below_symbol() + coarser;
  layout.lowest_key = lowest >> coarser;
  layout.contexts = (highest >> coarser) - layout.lowest_key + 1;
}

// Stretch is 16 bytes of a block that start with an element, and the 8 bytes after them. A thread reads one at a time,
// because loads of single elements would take most of its instructions.
struct Stretch {
  static constexpr u32 kBytes = 16, kWords = kBytes / 4;
  u32 words[kWords + 2];

  static DEVICE Stretch load(const u8* bytes, u32 lead, u32 number) {
    Bytes16 low = reinterpret_cast<const Bytes16*>(bytes)[number],
            high = reinterpret_cast<const Bytes16*>(bytes)[number + 1];
    auto aligned = [&](u32 i) { return i < kWords ? low[i % kWords] : high[i % kWords]; };
    Stretch stretch;
    UNROLL for (u32 i = 0; i < kWords + 2; i++) stretch.words[i] = funnel_right(aligned(i), aligned(i + 1), 8 * lead);
    return stretch;
  }

  // Returns the four bytes that start `skip` bytes into one of the words.
  DEVICE u32 at(u32 word, u32 skip) const { return funnel_right(words[word], words[word + 1], 8 * skip); }
};

// Calls use(word, skip) for each element of a stretch that lies in the block, with the arguments for Stretch::at.
template <class Use>
DEVICE void for_each_element(const FloatLayout& layout, u32 length, u32 stretch, Use use) {
  u32 remaining = length - layout.lead - stretch * Stretch::kBytes;
  NO_UNROLL for (u32 skip = 0; skip < 4; skip += layout.width) {
    u32 whole_words = divide_up(saturating_sub(remaining + 1, skip + layout.width), 4);
    UNROLL for (u32 word = 0; word < Stretch::kWords; word++) {
      if (word < whole_words) use(word, skip);
    }
  }
}

DEVICE u32 count_stretches(const FloatLayout& layout, u32 length) {
  return divide_up(length - layout.lead, Stretch::kBytes);
}

struct alignas(16) RepeatSpace {
  static constexpr u32 kIndexBits = 11;
  u32 seen[1 << kIndexBits];
};

// Reads all elements, and drops the bits that none of them uses from the layout. It gives up and returns false if over
// `max_repeated` bytes seem to repeat earlier ones, which a codec with matches would save. Every thread must call it.
DEVICE bool survey_elements(const u8* bytes, u32 length, FloatLayout& layout, u32 max_repeated, RepeatSpace& space,
                            ScanSpace& scan) {
  // A hash of the bytes selects one place in this many, so both copies of a repeat select the same places. It may
  // select nothing of a short pattern, so places at a fixed distance are probed too.
  constexpr u32 kBytesPerProbe = 64, kStretchesPerFixedProbe = 8;
  barrier();
  clear_aligned<kFloatThreads>(&space, sizeof space);
  barrier();
  u32 used = 0, repeated = 0;
  auto hash_of = [](u32 first, u32 second) {
    u32 mixed = first * 0x9E3779B1 + second;
    return (mixed ^ mixed >> 15) * 0x85EBCA77;
  };
  auto probe = [&](u32 hash) {
    u32* entry = &space.seen[hash * 0xC2B2AE3D >> (32 - RepeatSpace::kIndexBits)];
    if (atomic_exchange(entry, ~hash) == ~hash) repeated += kBytesPerProbe;
  };
  auto load = [&](u32 number) { return Stretch::load(bytes, layout.lead, number); };
  auto survey = [&](u32 number, const Stretch& stretch) {
    u32 selected = ~0u;
    for_each_element(layout, length, number, [&](u32 word, u32 skip) {
      used |= stretch.at(word, skip);
      selected = min(selected, hash_of(stretch.at(word, skip), stretch.at(word + 1, skip)));
    });
    // A run of one value is counted here, since the hash selects either all of it or nothing.
    if (stretch.words[0] == stretch.words[1] && stretch.words[1] == stretch.words[2]) {
      repeated += Stretch::kBytes;
      return;
    }
    if (selected < ~0u / kBytesPerProbe * layout.width) probe(selected);
    if (number % kStretchesPerFixedProbe == 0) probe(~hash_of(stretch.words[0], stretch.words[1]));
  };
  // The start of a block of text or code is enough to show its repeats.
  u32 count = count_stretches(layout, length);
  NO_UNROLL for (u32 first = 0, end = count / 16; first < count; first = end, end = count) {
    for_each_loaded<4>(first + thread_index(), end, kFloatThreads, load, survey);
    if (block_scan<Add, kFloatThreads>(scan, repeated).total > max_repeated) return false;
  }
  layout.drop_unused_bits(block_scan<Or, kFloatThreads>(scan, used).total);
  return true;
}
