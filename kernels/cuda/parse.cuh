// Match finder, stage 3: choose matches that do not overlap.
//
// A greedy parse is serial, but two parses from different starts soon fall into step. So each thread walks one
// stripe from its first byte. That tells where the parse leaves each stripe, and so where it enters the next.
// A second walk from there nearly always leaves at the same place; where it does not, the next stripe's first
// match is trimmed.
#pragma once
#include "scan.cuh"
#include "search.cuh"

constexpr u32 kStripe = kMaxBlock / kMatchThreads;
static_assert(kStripe == 64, "a stripe's positions are the bits of a u64");

// The bytes from `start` up to `end` repeat those `offset` before them.
struct alignas(8) Match {
  u16 start, offset;
  u32 end;
};

constexpr u32 kMaxMatches = kMaxBlock / kMinMatch;

struct ParseSpace {
  u64 worth_taking[kMatchThreads];
  u32 entry[kMatchThreads];
  u16 jump[kMatchThreads];
  u8 on_path[kMatchThreads];
};

// The matches that one thread chose. Bit i stands for position i of its stripe.
struct Walk {
  u64 starts = 0;
  u64 ends = 0;  // the last match's end has no bit if it lies beyond the stripe
  u32 exit;      // the first position after the stripe that no match covers
};

class StripeParser {
 public:
  DEVICE StripeParser(Text text, const u16* offsets, u32 match_limit, ParseSpace& space)
      : text_(text),
        offsets_(offsets),
        match_limit_(match_limit),
        space_(space),
        begin_(thread_index() * kStripe),
        stop_(begin_ + kStripe) {}

  // Walks from `entry` until it leaves the stripe or meets a match of the `earlier` walk.
  DEVICE Walk walk(u32 entry, const Walk& earlier) const {
    // One thread measures only this far. The warp measures the rest of a longer match.
    u32 limit = min(stop_ + kStripe, match_limit_);
    u64 worth_taking = begin_ < text_.length ? space_.worth_taking[thread_index()] : 0;
    Walk walk;
    u32 at = entry, offset = 0;
    bool unmeasured = false;
    while (at < stop_ && worth_taking >> (at - begin_)) {
      at += trailing_zeros64(worth_taking >> (at - begin_));
      u64 bit = u64(1) << (at - begin_);
      if (earlier.starts & bit) {
        walk.starts |= earlier.starts & -bit;
        walk.ends |= earlier.ends & -bit & ~bit;
        at = earlier.exit;
        break;
      }
      walk.starts |= bit;
      offset = offsets_[at];
      at = text_.match_end(at + kMinMatch, offset, limit);
      if (at < stop_) walk.ends |= u64(1) << (at - begin_);
      unmeasured = at == stop_ + kStripe;
    }
    walk.exit = max(at, stop_);

    for (u32 waiting = ballot(unmeasured); waiting;) {
      u32 lane = trailing_zeros(waiting);
      u32 end = text_.match_end_by_warp(shuffle(limit, lane), shuffle(offset, lane), match_limit_);
      if (lane == lane_index()) walk.exit = end;
      waiting &= ballot(lane_index() > lane && stop_ > end);
    }
    return walk;
  }

  // Follows the exits from the first stripe, by pointer doubling, and returns where that path enters this
  // stripe: at its end if a match covers it whole.
  DEVICE u32 find_entry(u32 exit) const {
    u32 me = thread_index(), stripes = divide_up(text_.length, kStripe);
    u32 jump = exit / kStripe;
    space_.jump[me] = jump;
    space_.on_path[me] = me == 0;
    space_.entry[me] = me == 0 ? 0 : stop_;
    barrier();
    for (u32 reach = 1; reach < stripes; reach *= 2) {
      bool marks = space_.on_path[me] && jump < stripes;
      u32 farther = jump < stripes ? space_.jump[jump] : jump;
      barrier();
      if (marks) space_.on_path[jump] = true;
      space_.jump[me] = jump = farther;
      barrier();
    }
    if (space_.on_path[me] && exit / kStripe < stripes) space_.entry[exit / kStripe] = exit;
    barrier();
    return space_.entry[me];
  }

  // Writes the walk's matches from `entry` on, in order with the other threads', and returns their total.
  DEVICE u32 record(Walk walk, u32 entry, u32 starts_below, ScanSpace& scan, Match* matches) const {
    if (entry >= stop_) walk.starts = 0;
    while (walk.starts && begin_ + trailing_zeros64(walk.starts) < entry &&
           (first_end(walk) < entry + kMinMatch || entry >= starts_below))
      drop_first(walk);

    Scanned place = block_scan<Add, kMatchThreads>(scan, bit_count64(walk.starts));
    for (Match* out = matches + place.before; walk.starts; drop_first(walk)) {
      u32 start = begin_ + trailing_zeros64(walk.starts);
      *out++ = {u16(max(start, entry)), offsets_[start], first_end(walk)};
    }
    barrier();
    return place.total;
  }

 private:
  DEVICE u32 first_end(const Walk& walk) const { return walk.ends ? begin_ + trailing_zeros64(walk.ends) : walk.exit; }

  static DEVICE void drop_first(Walk& walk) {
    walk.starts &= walk.starts - 1;
    walk.ends &= walk.ends - 1;
  }

  Text text_;
  const u16* offsets_;
  u32 match_limit_;
  ParseSpace& space_;
  u32 begin_, stop_;
};

template <class Format>
DEVICE u32 choose_matches(Text text, const u16* offsets, ParseSpace& space, ScanSpace& scan, Match* matches) {
  StripeParser parser(text, offsets, Format::match_limit(text.length), space);
  Walk trial = parser.walk(thread_index() * kStripe, Walk{});
  u32 entry = parser.find_entry(trial.exit);
  Walk chosen = parser.walk(entry, trial);
  // A covered stripe keeps its trial, in case the match that covered it is no longer chosen.
  if (entry == (thread_index() + 1) * kStripe) chosen = trial;
  entry = parser.find_entry(chosen.exit);
  return parser.record(chosen, entry, Format::starts_below(text.length), scan, matches);
}
