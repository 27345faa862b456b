// Implements the functions of cuda/platform.cuh for a build that runs on the CPU. Each CUDA thread is a fiber, and each
// barrier, shuffle or vote switches between fibers.
#pragma once

#define DEVICE inline
#define DEVICE_TABLE const
#define KERNEL(threads, blocks_per_sm) void
#define UNROLL
#define NO_UNROLL

namespace simt {

// Runs `body` once for each thread, one thread block after another. It aborts the process if the threads of a thread
// block wait at different kinds of barrier.
void launch(u32 blocks, u32 threads, u32 shared_bytes, void (*body)());

extern u32 thread, block, blocks;
extern void* shared;

// Waits for all threads of the thread block, and returns how many of them voted yes.
u32 sync_block(bool vote);
// Does the same for the first `threads` threads.
u32 sync_team(u32 threads, bool vote);
// Waits for all lanes of the warp. Returns an array of their 32 values, followed by the OR of those values.
const u32* sync_warp(u32 value);

}  // namespace simt

template <class Layout>
Layout& shared_memory() {
  return *static_cast<Layout*>(simt::shared);
}

inline u32 thread_index() { return simt::thread; }
inline u32 block_index() { return simt::block; }
inline u32 grid_size() { return simt::blocks; }

inline void barrier() { simt::sync_block(false); }
inline bool barrier_any(bool vote) { return simt::sync_block(vote); }
inline u32 barrier_count(bool vote) { return simt::sync_block(vote); }
template <u32 Threads>
void team_barrier() {
  simt::sync_team(Threads, false);
}
template <u32 Threads>
bool team_barrier_any(bool vote) {
  return simt::sync_team(Threads, vote);
}
inline void warp_barrier() { simt::sync_warp(0); }
inline void barrier_anywhere() { barrier(); }
inline bool barrier_anywhere_any(bool vote) { return barrier_any(vote); }
inline void keep_in_step() { simt::sync_warp(0); }
inline u32 computed_here(u32 value) { return value; }

inline u32 ballot(bool vote) {
  const u32* votes = simt::sync_warp(u32(vote) << simt::thread % kWarp);
  return votes[kWarp];
}

inline u32 shuffle(u32 value, u32 lane) { return simt::sync_warp(value)[lane % kWarp]; }

inline u32 shuffle_up(u32 value, u32 by) {
  u32 lane = simt::thread % kWarp;
  return shuffle(value, lane >= by ? lane - by : lane);
}

inline u32 atomic_exchange(u32* at, u32 value) {
  u32 old = *at;
  *at = value;
  return old;
}
inline void atomic_or(u32* at, u32 value) { *at |= value; }
inline void atomic_xor(u32* at, u32 value) { *at ^= value; }
inline void atomic_max(u32* at, u32 value) { *at = value > *at ? value : *at; }
inline void atomic_add(u32* at, u32 value) { *at += value; }
inline u32 atomic_increment(u32* at, u32 last) { return atomic_exchange(at, *at >= last ? 0 : *at + 1); }

inline u32 funnel_right(u32 low, u32 high, u32 bits) { return (u64(high) << 32 | low) >> bits % 32; }
inline u32 funnel_left(u32 low, u32 high, u32 bits) { return (u64(high) << 32 | low) << bits % 32 >> 32; }
inline float rough_log2(float x) { return __builtin_log2f(x); }
inline u32 leading_zeros(u32 x) { return x ? __builtin_clz(x) : 32; }
inline u32 highest_bit(u32 x) { return 31 - leading_zeros(x); }
inline u32 trailing_zeros(u32 x) { return x ? __builtin_ctz(x) : 32; }

inline u32 reverse_bits(u32 x) {
  u32 reversed = 0;
  for (u32 bit = 0; bit < 32; bit++) reversed |= (x >> bit & 1) << (31 - bit);
  return reversed;
}
