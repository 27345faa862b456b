// The fiber scheduler behind simt.h.
//
// One warp runs alone until all its lanes wait at a barrier of the thread block or of the team. After each barrier,
// the warps run forwards or backwards, at random. A missing barrier therefore shows as wrong output, as it might on a
// GPU. A warp outside the team overlaps only the team's work up to its first barrier, so later races with it stay
// hidden.
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "../cuda/platform.cuh"

// Sanitizers cannot follow a switch of stacks, so they are turned off in the functions that make one.
#define UNCHECKED __attribute__((no_sanitize("address", "undefined")))

namespace simt {

u32 thread, block, blocks;
void* shared;

namespace {

constexpr u32 kMaxThreads = 1024;
constexpr size_t kStackBytes = 64 * 1024 + 256;  // not a power of two, or all stacks would share cache sets

enum class Waits { kForWarp, kForTeam, kForBlock, kForLaunch };

struct Fiber {
  void* resume[5];
  Waits waits;
};

Fiber fibers[kMaxThreads];
void* scheduler[5];
void (*kernel)();
u32 lane_values[kWarp], exchanged[kWarp + 1];
u32 block_votes, team_votes, team_warps, outcome;

// swapcontext makes a system call each time. So ucontext only starts the fibers, and transfer switches between them.
#ifdef __x86_64__
// This does the same as the portable version below, with the same buffers: frame pointer, address and stack pointer. It
// makes no call that never returns, so the processor still predicts the returns that follow a switch.
[[gnu::noipa]] UNCHECKED void transfer(void** from, void** to) {
  asm volatile(
      "lea 1f(%%rip), %%rax; mov %%rbp, (%0); mov %%rax, 8(%0); mov %%rsp, 16(%0);"
      "mov (%1), %%rbp; mov 16(%1), %%rsp; jmp *8(%1); 1:"
      : "+D"(from), "+S"(to)
      :
      : "rax", "rbx", "r12", "r13", "r14", "r15", "memory");
}
#else
[[noreturn, gnu::noipa]] UNCHECKED void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] UNCHECKED void transfer(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}
#endif

// Each lane hands over to the next one, and the last lane of a warp to the scheduler.
UNCHECKED void wait(Waits reason) {
  Fiber& self = fibers[thread++];
  self.waits = reason;
  transfer(self.resume, thread % kWarp ? fibers[thread].resume : scheduler);
}

UNCHECKED void fiber_main() {
  transfer(fibers[thread].resume, scheduler);
  for (;;) {
    kernel();
    wait(Waits::kForLaunch);
  }
}

[[gnu::noipa]] UNCHECKED void start_fiber() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {malloc(kStackBytes), 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

[[noreturn]] void diverged(const char* who) {
  fprintf(stderr, "thread block %u: %s wait at different kinds of barrier\n", block, who);
  abort();
}

UNCHECKED void run_warp(u32 first) {
  for (;;) {
    thread = first;
    transfer(scheduler, fibers[first].resume);
    for (u32 lane = 1; lane < kWarp; lane++) {
      if (fibers[first + lane].waits != fibers[first].waits) diverged("the lanes of a warp");
    }
    if (fibers[first].waits != Waits::kForWarp) return;
    exchanged[kWarp] = 0;
    for (u32 lane = 0; lane < kWarp; lane++) exchanged[kWarp] |= exchanged[lane] = lane_values[lane];
  }
}

void run_block(u32 warps) {
  for (u32 released = warps; released;) {
    bool backwards = rand() % 2;
    for (u32 i = 0; i < released; i++) run_warp((backwards ? released - 1 - i : i) * kWarp);

    Waits waits = fibers[0].waits;
    released = waits == Waits::kForTeam ? team_warps : warps;
    for (u32 warp = 0; warp < warps; warp++) {
      if ((fibers[warp * kWarp].waits == waits) != (warp < released)) diverged("warps");
    }
    outcome = std::exchange(waits == Waits::kForTeam ? team_votes : block_votes, 0);
    if (waits == Waits::kForLaunch) released = 0;
  }
}

}  // namespace

UNCHECKED u32 sync_block(bool vote) {
  block_votes += vote;
  wait(Waits::kForBlock);
  return outcome;
}

UNCHECKED u32 sync_team(u32 threads, bool vote) {
  team_votes += vote, team_warps = threads / kWarp;
  wait(Waits::kForTeam);
  return outcome;
}

UNCHECKED const u32* sync_warp(u32 value) {
  lane_values[thread % kWarp] = value;
  wait(Waits::kForWarp);
  return exchanged;
}

void launch(u32 grid, u32 threads, u32 shared_bytes, void (*body)()) {
  static u32 started;
  for (; started < threads; started++) {
    thread = started;
    start_fiber();
  }
  kernel = body, blocks = grid;
  for (block = 0; block < grid; block++) {
    // The memory has exactly the requested size and is filled with garbage, to expose overruns and uninitialized reads.
    shared = memset(malloc(shared_bytes), 0xA5, shared_bytes);
    run_block(threads / kWarp);
    free(shared);
  }
}

}  // namespace simt
