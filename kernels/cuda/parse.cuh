// Match finder, stage 3: chooses matches that do not overlap.
//
// A greedy parse is serial, but two parses from different starts soon converge. So each thread first walks its stripe
// from the first byte. That shows where the parse leaves each stripe, and so where it enters the next. A second walk
// from that entry nearly always leaves at the same place. Where it does not, the next stripe's first match is trimmed.
//
// A walk that chooses a repeat offset stores it in place of the offset that the search found for that position.
#pragma once
#include "search.cuh"

constexpr u32 kStripe = kMaxBlock / kMatchThreads;
static_assert(kStripe == 64, "a stripe's positions are the bits of a u64");

// In a Match, the bytes from `start` up to `end` repeat the bytes `offset` positions earlier.
struct alignas(8) Match {
  u16 start, offset;
  u32 end;
};

constexpr u32 kMaxMatches = kMaxBlock / 3;

// Recent holds the last two distinct offsets, or zero where unknown. Zstandard can encode those cheaply.
struct Recent {
  u32 packed;

  DEVICE u32 last() const { return u16(packed); }
  DEVICE u32 before() const { return packed >> 16; }
  DEVICE void use(u32 offset) { packed = offset == last() ? packed : packed << 16 | offset; }
};

// Choice is a match that the parse considers. Its offset is zero if there is none.
struct Choice {
  u32 start, offset, end;
};

// Entry is the position and the recent offsets with which the parse enters a stripe.
struct Entry {
  u32 at;
  Recent recent;
};

struct ParseSpace {
  u32 entry[kMatchThreads];
  Recent recent[kMatchThreads];
  u16 jump[kMatchThreads];
  u8 on_path[kMatchThreads];
};

// Walk holds the matches that one thread chose. Bit i of each mask stands for position i of the thread's stripe.
struct Walk {
  u64 starts = 0;
  u64 ends = 0;  // the last match's end has no bit if it lies beyond the stripe
  Recent at_exit = {};
  u32 exit = 0;  // the first position after the stripe that no match covers
};

template <class Format>
class StripeParser {
 public:
  DEVICE StripeParser(Text text, u16* offsets, u64 worth_taking, ParseSpace& space)
      : text_(text),
        offsets_(offsets),
        worth_taking_(worth_taking),
        match_limit_(Format::match_limit(text.length)),
        space_(space),
        begin_(thread_index() * kStripe),
        stop_(begin_ + kStripe) {}

  // Parses from `entry` to the end of the stripe. As soon as the parse has converged with the `earlier` walk, it reuses
  // the rest of that walk. With repeat offsets, a choice depends on the two before it, so those should agree too.
  DEVICE Walk walk(Entry entry, const Walk& earlier) const {
    // A single thread extends a match only up to `limit`. The whole warp extends longer matches afterwards.
    u32 limit = min(stop_ + kStripe, match_limit_);
    Walk walk{.at_exit = entry.recent};
    u32 at = entry.at, offset = 0, agreements = 0;
    while (at < stop_) {
      u64 ahead = worth_taking_ & -bit_of(at), next = ahead & -ahead;
      if (earlier.starts & next && agreements >= 2 * Format::kRepeatsOffsets) {
        walk.starts |= earlier.starts & -next;
        walk.ends |= earlier.ends & -next & ~next;
        walk.at_exit = earlier.at_exit;
        at = earlier.exit, offset = 0;
        break;
      }
      Choice match = choose(at, begin_ + trailing_zeros64(ahead), walk.at_exit, limit);
      if (!match.offset) break;
      if constexpr (Format::kRepeatsOffsets) {
        agreements += earlier.starts & bit_of(match.start) && offsets_[match.start] == match.offset;
        offsets_[match.start] = match.offset;
        walk.at_exit.use(match.offset);
      }
      walk.starts |= bit_of(match.start);
      at = match.end, offset = match.offset;
      if (at < stop_) walk.ends |= bit_of(at);
    }
    walk.exit = max(at, stop_);

    for (u32 waiting = ballot(offset && at == stop_ + kStripe); waiting;) {
      u32 lane = trailing_zeros(waiting);
      u32 end = text_.match_end_by_warp(shuffle(limit, lane), shuffle(offset, lane), match_limit_);
      if (lane == lane_index()) walk.exit = end;
      waiting &= ballot(lane_index() > lane && stop_ > end);
    }
    return walk;
  }

  // Follows the chain of exits from the first stripe, by pointer doubling, and returns where that path enters this
  // thread's stripe. If one match covers the whole stripe, the entry is the stripe's end.
  DEVICE Entry find_entry(const Walk& walk) const {
    u32 exit = walk.exit, me = thread_index(), stripes = divide_up(text_.length, kStripe);
    u32 jump = exit / kStripe;
    space_.jump[me] = jump;
    space_.on_path[me] = me == 0;
    space_.entry[me] = me == 0 ? 0 : stop_;
    if (Format::kRepeatsOffsets) space_.recent[me] = {};
    barrier();
    for (u32 reach = 1; reach < stripes; reach *= 2) {
      bool marks = space_.on_path[me] && jump < stripes;
      u32 farther = jump < stripes ? space_.jump[jump] : jump;
      barrier();
      if (marks) space_.on_path[jump] = true;
      space_.jump[me] = jump = farther;
      barrier();
    }
    if (space_.on_path[me] && exit / kStripe < stripes) {
      space_.entry[exit / kStripe] = exit;
      if (Format::kRepeatsOffsets) space_.recent[exit / kStripe] = walk.at_exit;
    }
    barrier();
    return {space_.entry[me], Format::kRepeatsOffsets ? space_.recent[me] : Recent{}};
  }

  // Writes the walk's matches from `entry` onwards to `matches`, in position order across all threads. Returns the
  // total number of matches.
  DEVICE u32 record(Walk walk, u32 entry, ScanSpace& scan, Match* matches) const {
    u32 starts_below = Format::starts_below(text_.length);
    if (entry >= stop_) walk.starts = 0;
    while (walk.starts && begin_ + trailing_zeros64(walk.starts) < entry &&
           (first_end(walk) < entry + Format::kMinMatch || entry >= starts_below))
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

  DEVICE u64 bit_of(u32 position) const { return u64(1) << (position - begin_); }

  // Returns the next match from `at`: the one that the search found for `start`, or one with a recent offset. `start`
  // is the stripe's end if the search found no more.
  DEVICE Choice choose(u32 at, u32 start, Recent recent, u32 limit) const {
    auto measured = [&](Choice match) {
      if (match.offset) match.end = text_.match_end(match.start + Format::kMinMatch, match.offset, limit);
      return match;
    };
    Choice found{start, start < stop_ ? offsets_[start] : 0u};
    if constexpr (Format::kRepeatsOffsets) {
      Choice repeat = find_repeat(at, start + 2, recent), first = measured(repeat.offset ? repeat : found);
      // A repeat that ends this early leaves room for the other match.
      if (!found.offset || first.offset == found.offset || first.end <= start + 1) return first;
      found = measured(found);
      return Format::prefers_repeat(first, found) ? first : found;
    }
    return measured(found);
  }

  // Returns the first match at a recent offset that starts in the stripe and in [at, below), without its end.
  DEVICE Choice find_repeat(u32 at, u32 below, Recent recent) const {
    static_assert(Format::kMinMatch == 3);
    below = recent.last() ? min(min(below, stop_), Format::starts_below(text_.length)) : 0;
    u32 second = recent.before() ? recent.before() : recent.last();
    u64 last = 0, either = 0;
    NO_UNROLL for (; at < below; at += 6) {
      // Tests six positions at once. The lowest bit of the result is in the first byte that starts three equal ones.
      auto repeats = [&, here = text_.load8(at)](u32 offset) {
        u64 difference = here ^ text_.load8(at - offset);
        difference |= difference >> 8 | difference >> 16;
        return (difference - 0x010101010101) & ~difference & 0x808080808080;
      };
      last = repeats(recent.last()), either = last | repeats(second);
      if (either) break;
    }
    u32 start = at + trailing_zeros64(either) / 8;
    return {start, start >= below ? 0 : last & either & -either ? recent.last() : second};
  }

  DEVICE void drop_first(Walk& walk) const {
    walk.starts &= walk.starts - 1;
    walk.ends &= walk.ends - 1;
  }

  Text text_;
  u16* offsets_;
  u64 worth_taking_;
  u32 match_limit_;
  ParseSpace& space_;
  u32 begin_, stop_;
};

template <class Format>
DEVICE u32 choose_matches(Text text, u32 walks, u16* offsets, u64 worth_taking, ParseSpace& space, ScanSpace& scan,
                          Match* matches) {
  StripeParser<Format> parser(text, offsets, worth_taking, space);
  Entry entry{thread_index() * kStripe, {}};
  Walk chosen;
  NO_UNROLL for (u32 i = 0; i < walks; i++) {
    Walk walk = parser.walk(entry, chosen);
    // A stripe that one match covers keeps its old walk, in case a later pass no longer chooses that match.
    if (entry.at < (thread_index() + 1) * kStripe) chosen = walk;
    entry = parser.find_entry(chosen);
  }
  return parser.record(chosen, entry.at, scan, matches);
}
