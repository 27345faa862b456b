// Packs the payloads of a batch together, so that one copy can bring them all to the host.
#pragma once
#include "batch.cuh"
#include "scan.cuh"

constexpr u32 kPackThreads = 256;

struct PackShared {
  ScanSpace scan;
  u32 job_slot;
};

// Moves each payload from its block's offset in `scratch` to the next free 16-byte boundary in `stored`. With
// WithPlain, a block that did not shrink is packed too, from `plain`.
template <bool WithPlain>
DEVICE void pack_batch(BATCH_ARGUMENTS) {
  auto is_plain = [](const Job& job) { return WithPlain && job.status == kNotSmaller; };
  auto size_of = [&](const Job& job) { return is_plain(job) ? job.plain_length : job.stored_length; };
  auto& shared = shared_memory<PackShared>();
  for (JobQueue queue(ticket, count, shared.job_slot); queue.next();) {
    u32 units = 0;
    for (u32 i = thread_index(); i < queue.index; i += kPackThreads) units += divide_up(size_of(jobs[i]), 16);
    u32 at = 16 * block_scan<Add, kPackThreads>(shared.scan, units).total;
    Job& job = jobs[queue.index];
    copy_aligned<kPackThreads>(stored + at, (is_plain(job) ? plain : scratch) + job.plain_at, size_of(job));
    if (thread_index() == 0) job.stored_at = at;
  }
}
