// The payloads of floats and deltas, which docs/format.md specifies. An element is coded as a symbol, with rANS, and
// some raw bits. Each lane of one warp has a rANS state of its own, and all share one stream of 16-bit words.
#pragma once
#include "batch.cuh"

constexpr u8 kEqualsBase = 0x80;  // the whole payload of a delta that has no differences
constexpr u32 kFloatSymbols = 256, kDeltaSymbols = 64, kMaxContexts = 16;
constexpr u32 kSlotBits = 12, kSlots = 1 << kSlotBits;  // the frequencies of a table add up to kSlots
constexpr u32 kLowestState = 1 << 16, kStateBytes = 4 * kWarp;
constexpr u32 kMaxRowBytes = 3 * 2 * kWarp;  // each of a row's three steps takes at most one word for each lane
// A warp takes this many rows at a time, so that the work which does not depend on the states overlaps.
constexpr u32 kRowsAtOnce = 4;

struct SplitElement {
  u32 symbol, raw;
};

// FloatLayout has the fields of a payload's header, and converts between elements and their coded form.
struct FloatLayout {
  u32 width, lead, shift, is_signed;
  u32 key_shift, lowest_key, contexts;  // only for deltas

  DEVICE u32 bits_below_symbol() const { return saturating_sub(8 * width, 9); }
  DEVICE u32 sign() const { return 1u << (8 * width - 1); }
  DEVICE u32 magnitude(u32 element) const { return element & (sign() - 1); }
  DEVICE u32 elements(u32 length) const { return (length - lead) / width; }
  DEVICE u32 place_of(u32 element) const { return lead + element * width; }
  // Returns the position of one of the bytes that are in no element: first the lead, and then the tail.
  DEVICE u32 place_of_loose(u32 i, u32 length) const { return i < lead ? i : i + elements(length) * width; }
  DEVICE u32 loose_bytes(u32 length) const { return length - elements(length) * width; }

  // Sets `shift` and `is_signed`, from the OR of all elements.
  DEVICE void drop_unused_bits(u32 used) {
    shift = min(trailing_zeros(used), bits_below_symbol());
    is_signed = width > 1 && (used & sign());
  }

  // The methods below ignore any bits of their arguments that lie above an element's width.

  DEVICE u32 context(u32 base) const {
    return min(saturating_sub(magnitude(base) >> key_shift, lowest_key), contexts - 1);
  }

  template <bool Delta>
  DEVICE u32 raw_bits(u32 symbol) const {
    return Delta ? symbol % 32 : bits_below_symbol() - shift + is_signed;
  }

  template <bool Delta>
  DEVICE SplitElement split(u32 element, u32 base) const {
    if (!Delta) {
      u32 low = low_bits(element, bits_below_symbol()) >> shift;
      return {u8(element >> bits_below_symbol()), low << is_signed | (is_signed && (element & sign()))};
    }
    i32 change = (magnitude(element) >> shift) - (magnitude(base) >> shift);
    u32 size = change < 0 ? -change : change, bits = 32 - leading_zeros(size);
    return {bits + ((element ^ base) & sign() ? 32 : 0), low_bits(size << 1 | (change < 0), bits)};
  }

  template <bool Delta>
  DEVICE u32 join(u32 symbol, u32 raw, u32 base) const {
    if (!Delta) return symbol << bits_below_symbol() | raw >> is_signed << shift | (raw & is_signed ? sign() : 0);
    u32 size = ((1u << symbol % 32) + raw) >> 1;
    u32 changed = (magnitude(base) >> shift) + (raw & 1 ? -size : size);
    return ((symbol < 32 ? base : ~base) & sign()) | magnitude(changed << shift);
  }
};

// Returns the four bytes at any position of aligned memory.
DEVICE u32 word_at(const u8* bytes, u32 at) {
  const u32* words = reinterpret_cast<const u32*>(bytes) + at / 4;
  return funnel_right(words[0], words[1], 8 * at);
}

// Calls use(at, load(at)) for `at` from `first` up to `end`. AtOnce loads are on their way at a time. It may also
// call load(end), whose result it ignores.
template <u32 AtOnce, class Load, class Use>
DEVICE void for_each_loaded(u32 first, u32 end, u32 step, Load load, Use use) {
  NO_UNROLL for (u32 at = first; at < end; at += AtOnce * step) {
    decltype(load(at)) loaded[AtOnce];
    UNROLL for (u32 i = 0; i < AtOnce; i++) loaded[i] = load(min(at + i * step, end));
    UNROLL for (u32 i = 0; i < AtOnce; i++) {
      if (at + i * step < end) use(at + i * step, loaded[i]);
    }
  }
}

struct alignas(16) WindowSpace {
  static constexpr u32 kHalf = 16 * kWarp;
  u32 words[2 * kHalf / 4];
};

// Window lets one warp walk through device memory without waiting for it. It keeps the current kilobyte in shared
// memory, and the next half kilobyte is on its way into registers. All lanes must construct it and call `reach`
// together.
template <bool Backwards>
class Window {
 public:
  // A walk backwards reads only below `end`. A walk forwards starts at zero.
  DEVICE Window(const u8* bytes, WindowSpace& space, u32 end = 0)
      : bytes_(reinterpret_cast<const Bytes16*>(bytes)), space_(space), next_(Backwards ? end / kHalf : 0) {
    fetch();
  }

  // Makes the bytes as far as `at` readable. Those that are over kHalf behind it may be dropped.
  DEVICE void reach(u32 at) {
    NO_UNROLL while (Backwards ? i32(at / kHalf) <= next_ : i32(at / kHalf) >= next_) {
      warp_barrier();
      reinterpret_cast<Bytes16*>(space_.words)[next_ % 2 * kWarp + lane_index()] = fetched_;
      next_ += Backwards ? -1 : 1;
      // Fetching last lets the load go straight to `fetched_`. A copy from another register would wait for it.
      warp_barrier();
      fetch();
    }
  }

  DEVICE u32 word_at(u32 at) const {
    return funnel_right(space_.words[at / 4 % kWords], space_.words[(at / 4 + 1) % kWords], 8 * at);
  }
  DEVICE u32 half_word_at(u32 at) const { return reinterpret_cast<const u16*>(space_.words)[at / 2 % (2 * kWords)]; }

 private:
  static constexpr u32 kHalf = WindowSpace::kHalf, kWords = sizeof(WindowSpace) / 4;

  DEVICE void fetch() {
    if (next_ >= 0) fetched_ = bytes_[next_ * kWarp + lane_index()];
  }

  const Bytes16* bytes_;
  WindowSpace& space_;
  i32 next_;  // the half that `fetched_` belongs to
  Bytes16 fetched_;
};
