// Reads the header of a DEFLATE block, and builds the tables that decode its Huffman codes with a whole thread block.
#pragma once
#include "bits.cuh"
#include "deflate_format.cuh"
#include "scan.cuh"

constexpr u32 kInflateThreads = 512;

// The fixed codes have two more symbols in each alphabet than a stream may use.
constexpr u32 kFixedLiterals = 288, kFixedDistances = 32;

// A DeflateCell describes a symbol together with its extra bits, so that the same instructions decode every symbol.
struct DeflateCell {
  enum Kind : u32 {
    kLiteral = 1 << 10,
    kLength = 1 << 11,
    kDistance = 1 << 12,
    kLink = 1 << 13,
    kEnd = 1 << 14,
    kInvalid = 1 << 15,
  };

  u32 packed;

  static DEVICE DeflateCell of(Kind kind, u32 code_length, u32 base = 0, u32 extra_bits = 0) {
    return {(code_length + extra_bits) | code_length << 5 | kind | base << 16};
  }
  // A link's base is the position of a subtable, and its lowest bits are the mask for an index into it.
  static DEVICE DeflateCell link(u32 subtable, u32 cells) { return {(cells - 1) | kLink | subtable << 16}; }

  DEVICE bool is(u32 kinds) const { return packed & kinds; }
  // Returns the number of bits in the code and its extra bits, which is at most 28.
  DEVICE u32 size() const { return packed % 32; }
  DEVICE u32 base() const { return packed >> 16; }
  // Returns the base plus the extra bits. `bits` must start with the code.
  DEVICE u32 value(u32 bits) const { return base() + funnel_right(low_bits(bits, size()), 0, packed >> 5); }
};

// An alphabet names the table that decodes it, and makes the cell for a symbol whose code has `length` bits.
struct LiteralAlphabet {
  static constexpr u32 kTable = 0, kMaxSymbols = kFixedLiterals;

  static DEVICE DeflateCell cell(u32 symbol, u32 length) {
    if (symbol < kEndOfBlock) return DeflateCell::of(DeflateCell::kLiteral, length, symbol);
    if (symbol == kEndOfBlock) return DeflateCell::of(DeflateCell::kEnd, length);
    if (symbol >= kLiteralSymbols) return DeflateCell::of(DeflateCell::kInvalid, length);
    if (symbol == kLiteralSymbols - 1) return DeflateCell::of(DeflateCell::kLength, length, kDeflateMaxMatch);
    return DeflateCell::of(DeflateCell::kLength, length, kDeflateMinMatch + LengthRanges::base(symbol - kFirstLength),
                           LengthRanges::extra_bits(symbol - kFirstLength));
  }
};

struct DistanceAlphabet {
  static constexpr u32 kTable = 1, kMaxSymbols = kFixedDistances;

  static DEVICE DeflateCell cell(u32 symbol, u32 length) {
    if (symbol >= kDistanceSymbols) return DeflateCell::of(DeflateCell::kInvalid, length);
    return DeflateCell::of(DeflateCell::kDistance, length, 1 + DistanceRanges::base(symbol),
                           DistanceRanges::extra_bits(symbol));
  }
};

// The alphabet of code lengths borrows the table of the distances. Its runs are a kLength, which repeats the previous
// length, and a kDistance, which skips symbols that have no code.
struct CodeLengthAlphabet {
  static constexpr u32 kTable = DistanceAlphabet::kTable, kMaxSymbols = kLengthSymbols;

  static DEVICE DeflateCell cell(u32 symbol, u32 length) {
    if (symbol < kRepeatPrevious) return DeflateCell::of(DeflateCell::kLiteral, length, symbol);
    return DeflateCell::of(symbol == kRepeatPrevious ? DeflateCell::kLength : DeflateCell::kDistance, length,
                           min_run(symbol), run_bits(symbol));
  }
};

// DeflateTables holds two root tables, which are indexed by the next kRootBits of the stream, and then their subtables
// for longer codes.
struct DeflateTables {
  static constexpr u32 kRootBits = 9, kRoot = 1 << kRootBits, kRestBits = kDeflateMaxCodeLength - kRootBits;
  // A subtable whose codes have one length has a cell for each code. Codes are sorted by length, so the other subtables
  // all differ in size, and together have fewer cells than this.
  static constexpr u32 kSpareCells = 2 << kRestBits;

  DeflateCell cells[2 * kRoot + kFixedLiterals + kFixedDistances + 2 * kSpareCells];

  static DEVICE u32 subtables_at(u32 table) { return 2 * kRoot + table * (kFixedLiterals + kSpareCells); }

  // Returns the cell of the code at the start of `bits`.
  DEVICE DeflateCell find(u32 table, u32 bits) const {
    DeflateCell cell = cells[table * kRoot + bits % kRoot];
    return cell.is(DeflateCell::kLink) ? cells[cell.base() + low_bits(bits / kRoot & cell.packed, kRestBits)] : cell;
  }
};

// DeflateCursor reads a stream forwards. Calls of peek and skip must alternate. peek starts loading the word that skip
// may need, so that the load overlaps the lookup of a symbol.
class DeflateCursor {
 public:
  DEVICE DeflateCursor(Bits stream, u32 bit)
      : bit(bit), words_(stream.words), low_(words_[bit / 32]), high_(words_[bit / 32 + 1]) {}

  DEVICE u32 peek() {
    if (needs_word_) next_ = (words_ + 2)[bit / 32];
    return funnel_right(low_, high_, bit);
  }
  // `count` must be at most 32.
  DEVICE void skip(u32 count) {
    needs_word_ = (bit ^ (bit + count)) & 32, bit += count;
    if (needs_word_) low_ = high_, high_ = next_;
  }

  u32 bit;

 private:
  const u32* words_;
  u32 low_, high_, next_ = 0, needs_word_ = 1;
};

// CanonicalCode is a Huffman code in the order of its code words, which here are left-aligned to 15 bits.
struct CanonicalCode {
  static constexpr u32 kLengths = kDeflateMaxCodeLength + 1, kFull = 1 << kDeflateMaxCodeLength;

  u16 sorted[kFixedLiterals];
  // For each length: the number of its codes, the number of codes of up to that length, and the code after its last.
  u32 count[kLengths], sorted_end[kLengths], code_end[kLengths];

  // Sorts the symbols, with a warp for each length, and returns whether the code is valid. As in zlib, a code may be
  // incomplete only if no code word is longer than one bit. Every thread must call it. It ends in a barrier.
  DEVICE bool sort(const u8* lengths, u32 symbols) {
    constexpr u32 kWarps = kInflateThreads / kWarp;
    u32 lane = lane_index();
    NO_UNROLL for (u32 length = 1 + warp_index(); length < kLengths; length += kWarps) {
      u32 found = 0;
      NO_UNROLL for (u32 i = lane; i - lane < symbols; i += kWarp) {
        found += bit_count(ballot(i < symbols && lengths[i] == length));
      }
      if (lane == 0) count[length] = found;
    }
    barrier();
    u32 mine = lane > 0 && lane < kLengths ? count[lane] : 0, placed = warp_scan_inclusive<Add>(mine);
    u32 code = warp_scan_inclusive<Add>(mine * (kFull >> lane));
    if (thread_index() < kLengths) sorted_end[lane] = placed, code_end[lane] = code;
    NO_UNROLL for (u32 length = 1 + warp_index(); length < kLengths; length += kWarps) {
      u32 at = shuffle(placed, length - 1), end = shuffle(placed, length);
      NO_UNROLL for (u32 i = lane; at < end; i += kWarp) {
        bool found = i < symbols && lengths[i] == length;
        u32 lanes = ballot(found);
        if (found) sorted[at + bit_count(lanes & lanes_below())] = i;
        at += bit_count(lanes);
      }
    }
    barrier();
    return code_end[kLengths - 1] == kFull || sorted_end[kLengths - 1] == min(sorted_end[1], 1);
  }

  // Returns the length of the code word that `code` starts with, or zero if there is none.
  DEVICE u32 length_of(u32 code) const {
    u32 shorter = 0;
    UNROLL for (u32 step = kLengths / 2; step; step /= 2) shorter += code >= code_end[shorter + step] ? step : 0;
    return (shorter + 1) % kLengths;
  }

  template <class Alphabet>
  DEVICE DeflateCell cell(u32 code, u32 length) const {
    if (length == 0) return DeflateCell::of(DeflateCell::kInvalid, 0);
    u32 later = (code_end[length] - 1 - code) >> (kDeflateMaxCodeLength - length);
    return Alphabet::cell(sorted[sorted_end[length] - 1 - later], length);
  }
};

struct DeflateHeaderSpace {
  CanonicalCode code;
  u8 lengths[kFixedLiterals + kFixedDistances], code_length_lengths[kLengthSymbols];
  u32 end;  // the bit after the header
};

// DeflateHeader builds the tables for one block. Every thread must make every call.
struct DeflateHeader {
  DeflateTables& tables;
  DeflateHeaderSpace& space;
  ScanSpace& scan;

  DEVICE bool use_fixed_codes() const {
    for (u32 i = thread_index(); i < sizeof space.lengths; i += kInflateThreads)
      space.lengths[i] = i < 144 ? 8 : i < 256 ? 9 : i < 280 ? 7 : i < kFixedLiterals ? 8 : 5;
    barrier();
    return build_both(kFixedLiterals, kFixedDistances);
  }

  // Reads the codes of a dynamic block, advances `bit` past them, and returns whether they are valid. It does not look
  // for the end of the stream, because the longest header is shorter than kReadSlack.
  DEVICE bool read_codes(Bits stream, u32& bit) const {
    u32 me = thread_index(), literals = kFirstLength + stream.peek(bit, 5), distances = 1 + stream.peek(bit + 5, 5);
    u32 listed = 4 + stream.peek(bit + 10, 4);
    if (literals > kLiteralSymbols || distances > kDistanceSymbols) return false;
    if (me < kLengthSymbols)
      space.code_length_lengths[kLengthSymbolOrder[me]] = me < listed ? stream.peek(bit + 14 + 3 * me, 3) : 0;
    for (u32 i = me; i < sizeof space.lengths; i += kInflateThreads) space.lengths[i] = 0;
    barrier();
    if (!build<CodeLengthAlphabet>(space.code_length_lengths, kLengthSymbols)) return false;
    if (barrier_any(me == 0 && !read_lengths({stream, bit + 14 + 3 * listed}, literals + distances))) return false;
    bit = space.end;
    return build_both(literals, distances);
  }

 private:
  // This is the serial part, which one thread runs.
  DEVICE bool read_lengths(DeflateCursor cursor, u32 symbols) const {
    u32 i = 0;
    NO_UNROLL while (i < symbols) {
      u32 bits = cursor.peek();
      DeflateCell cell = tables.cells[CodeLengthAlphabet::kTable * DeflateTables::kRoot + bits % DeflateTables::kRoot];
      cursor.skip(cell.size());
      if (cell.is(DeflateCell::kLiteral)) {
        space.lengths[i++] = cell.base();
      } else if (cell.is(DeflateCell::kDistance)) {
        i += cell.value(bits);
      } else {
        u32 end = i + cell.value(bits);
        if (cell.is(DeflateCell::kInvalid) || i == 0 || end > symbols) return false;
        NO_UNROLL for (u32 previous = space.lengths[i - 1]; i < end; i++) space.lengths[i] = previous;
      }
    }
    space.end = cursor.bit;
    return i == symbols;
  }

  DEVICE bool build_both(u32 literals, u32 distances) const {
    return build<LiteralAlphabet>(space.lengths, literals) &&
           build<DistanceAlphabet>(space.lengths + literals, distances);
  }

  // Builds one table, and returns whether its code is valid. It ends in a barrier.
  template <class Alphabet>
  DEVICE bool build(const u8* lengths, u32 symbols) const {
    constexpr u32 kRootBits = DeflateTables::kRootBits, kRoot = DeflateTables::kRoot;
    constexpr u32 kRestBits = DeflateTables::kRestBits;
    const CanonicalCode& code = space.code;
    if (!space.code.sort(lengths, symbols)) return false;

    // The longest codes come last, and at least two share each subtable. So all subtables are made in the first turn.
    static_assert(Alphabet::kMaxSymbols / 2 <= kInflateThreads && kRoot % kInflateThreads == 0);
    bool has_subtables = code.sorted_end[kRootBits] < code.sorted_end[kDeflateMaxCodeLength];
    NO_UNROLL for (u32 i = thread_index(); i < kRoot; i += kInflateThreads, has_subtables = false) {
      u32 prefix = kRoot - 1 - i, first = prefix << kRestBits;
      u32 longest = code.length_of(first + low_bits(~0u, kRestBits));
      DeflateCell cell = code.cell<Alphabet>(first + low_bits(~0u, kRestBits), longest);
      if (has_subtables) {
        u32 depth = saturating_sub(longest, kRootBits), size = depth ? 1 << depth : 0;
        u32 at = DeflateTables::subtables_at(Alphabet::kTable) + block_scan<Add, kInflateThreads>(scan, size).before;
        if (depth) cell = DeflateCell::link(at, size);
        NO_UNROLL for (u32 j = 0; j < size; j++) {
          u32 word = first + (j << (kRestBits - depth));
          tables.cells[at + reversed(j, depth)] = code.cell<Alphabet>(word, code.length_of(word));
        }
      }
      tables.cells[Alphabet::kTable * kRoot + reversed(prefix, kRootBits)] = cell;
    }
    barrier();
    return true;
  }
};
