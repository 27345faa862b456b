// Parallel scans (prefix sums, maxima, ORs and XORs) over a warp, a team or a whole thread block.
#pragma once
#include "platform.cuh"

struct Add {
  static DEVICE u32 apply(u32 a, u32 b) { return a + b; }
};
struct Max {
  static DEVICE u32 apply(u32 a, u32 b) { return max(a, b); }
};
struct Or {
  static DEVICE u32 apply(u32 a, u32 b) { return a | b; }
};
struct Xor {
  static DEVICE u32 apply(u32 a, u32 b) { return a ^ b; }
};

struct ScanSpace {
  u32 warp_total[kWarp];
};

struct Scanned {
  u32 before;  // the result over all lower threads; zero for the first thread
  u32 total;
};

template <class Op>
DEVICE u32 warp_scan_inclusive(u32 value) {
  UNROLL for (u32 by = 1; by < kWarp; by *= 2) {
    u32 below = shuffle_up(value, by);
    if (lane_index() >= by) value = Op::apply(below, value);
  }
  return value;
}

template <class Op>
DEVICE u32 warp_total(u32 value) {
  return shuffle(warp_scan_inclusive<Op>(value), kWarp - 1);
}

// Each of the first `Threads` threads must call it. It is a barrier among them, and `space` may be reused as soon as it
// returns.
template <class Op, u32 Threads>
DEVICE Scanned block_scan(ScanSpace& space, u32 value) {
  u32 lane = lane_index(), warp = warp_index();
  u32 inclusive = warp_scan_inclusive<Op>(value);
  if (lane == kWarp - 1) space.warp_total[warp] = inclusive;
  team_barrier<Threads>();
  u32 warps = warp_scan_inclusive<Op>(lane < Threads / kWarp ? space.warp_total[lane] : 0);
  team_barrier<Threads>();
  u32 warps_before = shuffle(warps, warp - 1), lanes_before = shuffle_up(inclusive, 1);
  return {Op::apply(warp ? warps_before : 0, lane ? lanes_before : 0), shuffle(warps, kWarp - 1)};
}
