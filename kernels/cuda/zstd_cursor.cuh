// Reads the sequences of a Zstandard block. Each sequence's states and position follow from the one before it, so that
// is serial by the nature of the format.
//
// One warp, the scout, runs through the stream and does as little as possible: it steps the three FSE states, and skips
// the extra bits. It leaves a cursor at every kRoundShare-th sequence. From each cursor, one thread then reads its
// share of the sequences in full.
//
// The stream is read backwards, from its highest bit.
#pragma once
#include "zstd_rounds.cuh"
#include "zstd_tables.cuh"

using FseTables = FseCell[kFields][1 << kMaxFseLog];

// Cursor is the place of one sequence. In a damaged stream, `bit` may fall below the start of the sequences. It
// stops at bit 32 of the frame, so that reading the 32 bits below it stays in bounds.
struct alignas(16) Cursor {
  u32 bit, literal_length, offset, match_length;

  // Returns the sequence, and moves to the next. A block's last sequence is not followed by bits for the states.
  DEVICE RawSequence read(Bits stream, const FseTables& tables, bool is_last) {
    FseCell l = tables[kLiteralLength][literal_length], o = tables[kOffset][offset],
            m = tables[kMatchLength][match_length];
    auto value = [&](Field field, FseCell cell) {
      skip(cell.extra_bits());
      return kFieldFormats[field].base[cell.symbol()] + stream.peek(bit, cell.extra_bits());
    };
    RawSequence s;
    s.offset = value(kOffset, o);
    s.match_length = value(kMatchLength, m) + kZstdMinMatch;
    s.literals = value(kLiteralLength, l);
    step_states(l, o, m, stream.peek32(bit - 32));
    if (!is_last) skip(l.state_bits() + o.state_bits() + m.state_bits());
    return s;
  }

  DEVICE void step_states(FseCell l, FseCell o, FseCell m, u32 ahead) {
    literal_length = l.next(ahead);
    match_length = m.next(l.skip(ahead));
    offset = o.next(m.skip(l.skip(ahead)));
  }

  DEVICE void skip(u32 bits) { bit = max(bit, 32 + bits) - bits; }
};

// Scout is the serial part. One whole warp must call its methods, and all its lanes do the same work.
class Scout {
 public:
  // Window is the part of the stream that the scout is in.
  union Window {
    static constexpr u32 kChunks = 4 * kWarp;
    Bytes16 chunks[kChunks];
    u32 words[4 * kChunks];
  };

  DEVICE Scout(Bits stream, const FseTables& tables, Window& window)
      : stream_(stream), tables_(tables), window_(window) {}

  // Writes the cursors of `count` shares, of which `at` is the first, and returns the cursor that follows them.
  DEVICE Cursor mark(Cursor at, Cursor* cursors, u32 count) {
    NO_UNROLL for (u32 i = 0; i < count;) {
      if (at.bit < lowest_ && first_word_ > 0) load_window(at.bit);
      NO_UNROLL for (; i < count && at.bit >= lowest_; i++) {
        if (lane_index() == 0) cursors[i] = at;
        if (!pass_quickly(at)) break;
      }
      // What remains is a share with a wide sequence, or one near the start of the stream.
      if (i < count && (at.bit >= lowest_ || first_word_ == 0)) {
        if (lane_index() == 0) cursors[i] = at;
        NO_UNROLL for (u32 j = 0; j < kRoundShare; j++) at.read(stream_, tables_, false);
        i++;
      }
    }
    return at;
  }

 private:
  // The most bits that pass_quickly looks at. A sequence has up to 63 extra bits, and 26 for the states.
  static constexpr u32 kShareReach = kRoundShare * (63 + 26) + 32;

  // Makes the window end just above `bit`, or start with the stream, which must be on a 16-byte boundary.
  DEVICE void load_window(u32 bit) {
    u32 end = bit / 128 + 1, first = saturating_sub(end, Window::kChunks);
    first_word_ = 4 * first, lowest_ = 32 * first_word_ + kShareReach;
    warp_barrier();
    UNROLL for (u32 lane = lane_index(), i = lane; i < lane + Window::kChunks; i += kWarp) {
      window_.chunks[i] = reinterpret_cast<const Bytes16*>(stream_.words)[min(first + i, end - 1)];
    }
    warp_barrier();
  }

  // Moves `at` past one share. It fetches the next 64 bits together with the cells, before it knows which of them it
  // needs, so each sequence waits for memory only once. For a wide sequence, which has 32 extra bits or more and is
  // rare, they are not enough. It then returns false, and leaves `at` alone.
  DEVICE bool pass_quickly(Cursor& at) const {
    Cursor next = at;
    u32 sums = 0;
    UNROLL for (u32 i = 0; i < kRoundShare; i++) {
      FseCell l = tables_[kLiteralLength][next.literal_length], o = tables_[kOffset][next.offset],
              m = tables_[kMatchLength][next.match_length];
      const u32* word = window_.words + (next.bit / 32 - first_word_);
      u32 high = funnel_right(word[-1], word[0], next.bit), low = funnel_right(word[-2], word[-1], next.bit);
      FseCell sum{l.packed + o.packed + m.packed};
      next.bit -= sum.extra_bits() + sum.state_bits();
      next.step_states(l, o, m, funnel_left(low, high, sum.extra_bits()));
      sums |= sum.packed;
    }
    if (FseCell{sums}.extra_bits() >= 32) return false;
    at = next;
    return true;
  }

  Bits stream_;
  const FseTables& tables_;
  Window& window_;
  // The start of the window, and the lowest bit from which pass_quickly stays inside it. At first there is no window.
  u32 first_word_ = ~0u, lowest_ = ~0u;
};
