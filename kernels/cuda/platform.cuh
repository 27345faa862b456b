// Everything that the kernels use from CUDA. The GPU build needs only clang, and no CUDA headers. The host build gets
// the same names from host/simt.h.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;

using Bytes16 = u32 __attribute__((vector_size(16)));

constexpr u32 kWarp = 32;

#ifdef __CUDA__

#define DEVICE __attribute__((device, always_inline)) inline
#define DEVICE_TABLE __attribute__((device)) const
#define KERNEL(threads, blocks_per_sm) extern "C" __attribute__((global, launch_bounds(threads, blocks_per_sm))) void
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("nounroll")

extern __attribute__((shared)) Bytes16 dynamic_shared[];

template <class Layout>
DEVICE Layout& shared_memory() {
  return *reinterpret_cast<Layout*>(dynamic_shared);
}

// The read is volatile, so that the compiler does not compute everything that follows from the index once, before the
// loop over jobs, and then spill it. Read it into a variable if a loop's bounds use it twice.
DEVICE u32 thread_index() {
  u32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < 1024);
  return index;
}
DEVICE u32 block_index() { return __nvvm_read_ptx_sreg_ctaid_x(); }
DEVICE u32 grid_size() { return __nvvm_read_ptx_sreg_nctaid_x(); }

DEVICE void barrier() { __syncthreads(); }
DEVICE bool barrier_any(bool vote) { return __nvvm_bar0_or(vote); }
DEVICE u32 barrier_count(bool vote) { return __nvvm_bar0_popc(vote); }
// Barriers among all threads, which different warps may reach at different places in the code.
DEVICE void barrier_anywhere() { asm volatile("barrier.sync 1;" ::: "memory"); }
DEVICE bool barrier_anywhere_any(bool vote) {
  u32 any;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; barrier.red.or.pred p, 1, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"(u32(vote))
               : "memory");
  return any;
}
// Barriers among the first `Threads` threads of the thread block, which are a whole number of warps. The other warps
// work on meanwhile. A thread block can have only one team at a time, because all teams use hardware barrier 2.
template <u32 Threads>
DEVICE void team_barrier() {
  asm volatile("bar.sync 2, %0;" ::"n"(Threads) : "memory");
}
template <u32 Threads>
DEVICE bool team_barrier_any(bool vote) {
  u32 any;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, 2, %2, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"(u32(vote)), "n"(Threads)
               : "memory");
  return any;
}

// Marks a place where compression is better if a warp's lanes advance together. Correctness never depends on it. A
// GPU's lanes do so anyway, so only the host build acts on it.
DEVICE void keep_in_step() {}

// Returns its argument, and keeps the compiler from moving that computation elsewhere, where it would need more
// registers.
DEVICE u32 computed_here(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

// All 32 lanes must make these calls together.
DEVICE void warp_barrier() { __nvvm_bar_warp_sync(~0u); }
DEVICE u32 ballot(bool vote) { return __nvvm_vote_ballot_sync(~0u, vote); }
DEVICE u32 shuffle(u32 value, u32 lane) { return __nvvm_shfl_sync_idx_i32(~0u, value, lane, 31); }
// Returns the value of the lane `by` below. A lane that has no such neighbour gets its own value.
DEVICE u32 shuffle_up(u32 value, u32 by) { return __nvvm_shfl_sync_up_i32(~0u, value, by, 0); }

DEVICE u32 atomic_exchange(u32* at, u32 value) { return __nvvm_atom_xchg_gen_i((int*)at, value); }
DEVICE void atomic_or(u32* at, u32 value) { __nvvm_atom_or_gen_i((int*)at, value); }
DEVICE void atomic_xor(u32* at, u32 value) { __nvvm_atom_xor_gen_i((int*)at, value); }
DEVICE void atomic_max(u32* at, u32 value) { __nvvm_atom_max_gen_ui(at, value); }
DEVICE void atomic_add(u32* at, u32 value) { __nvvm_atom_add_gen_i((int*)at, value); }
// Returns the old value and adds one, except that `last` wraps to zero.
DEVICE u32 atomic_increment(u32* at, u32 last) { return __nvvm_atom_inc_gen_ui(at, last); }

// Returns the low word of high:low, shifted right by bits % 32.
DEVICE u32 funnel_right(u32 low, u32 high, u32 bits) {
  u32 result;
  asm("shf.r.wrap.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(bits));
  return result;
}
// Returns the high word of high:low, shifted left by bits % 32.
DEVICE u32 funnel_left(u32 low, u32 high, u32 bits) {
  u32 result;
  asm("shf.l.wrap.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(bits));
  return result;
}

// leading_zeros and trailing_zeros return 32 for zero.
DEVICE u32 leading_zeros(u32 x) {
  u32 result;
  asm("clz.b32 %0, %1;" : "=r"(result) : "r"(x));
  return result;
}
// Returns the position of the highest set bit, or ~0 for zero.
DEVICE u32 highest_bit(u32 x) {
  u32 result;
  asm("bfind.u32 %0, %1;" : "=r"(result) : "r"(x));
  return result;
}
DEVICE u32 reverse_bits(u32 x) { return __builtin_bitreverse32(x); }
DEVICE u32 trailing_zeros(u32 x) { return leading_zeros(reverse_bits(x)); }

DEVICE float rough_log2(float x) { return __nvvm_lg2_approx_ftz_f(x); }

#else
#include "../host/simt.h"
#endif

DEVICE u32 lane_index() { return thread_index() % kWarp; }
DEVICE u32 warp_index() { return thread_index() / kWarp; }
DEVICE u32 bit_count(u32 x) { return __builtin_popcount(x); }
DEVICE u32 trailing_zeros64(u64 x) { return (u32(x) ? 0 : 32) + trailing_zeros(u32(x) ? u32(x) : x >> 32); }
DEVICE u32 bit_count64(u64 x) { return __builtin_popcountll(x); }
// Returns the lowest `count` bits of x. `count` must be below 32.
DEVICE constexpr u32 low_bits(u32 x, u32 count) { return x & ((1u << count) - 1); }
DEVICE u32 lanes_below() { return low_bits(~0u, lane_index()); }
DEVICE constexpr u32 min(u32 a, u32 b) { return a < b ? a : b; }
DEVICE constexpr u32 max(u32 a, u32 b) { return a > b ? a : b; }
DEVICE constexpr u32 divide_up(u32 a, u32 b) { return (a + b - 1) / b; }
// Returns a - b, or zero if b is larger.
DEVICE constexpr u32 saturating_sub(u32 a, u32 b) { return a > b ? a - b : 0; }
