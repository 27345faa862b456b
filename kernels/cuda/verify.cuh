// Checks what was compressed, from the host's memory and back to it.
//
// The decoded bytes must equal the input, and have the checksum that the host took before the copy up. The
// host then checks the stored bytes that come down against the checksum taken here, which is mixed with the number
// of planes, since the bytes are no use without it.
#pragma once
#include "crc32c.cuh"

struct VerifyShared {
  CrcSlices slices;
  ScanSpace scan;
  u32 job_slot;
};

DEVICE bool my_share_differs(const u8* a, const u8* b, u32 length) {
  u32 difference = 0;
  for (u32 i = thread_index(); i < length / 16; i += kCrcThreads) {
    Bytes16 left = reinterpret_cast<const Bytes16*>(a)[i], right = reinterpret_cast<const Bytes16*>(b)[i];
    UNROLL for (u32 word = 0; word < 4; word++) difference |= left[word] ^ right[word];
  }
  u32 in_tail = length / 16 * 16 + thread_index();
  return difference || (in_tail < length && a[in_tail] != b[in_tail]);
}

// `scratch` holds what `stored` decoded to.
DEVICE void verify_batch(BATCH_ARGUMENTS) {
  auto& shared = shared_memory<VerifyShared>();
  copy_aligned<kCrcThreads>(&shared.slices, &kCrcTables.slices, sizeof(CrcSlices));
  for (JobQueue queue(ticket, count, shared.job_slot); queue.next();) {
    Job& job = jobs[queue.index];
    if (job.status != kDone) continue;
    const u8* decoded = scratch + job.plain_at;
    bool differs = barrier_any(my_share_differs(decoded, plain + job.plain_at, job.plain_length));
    u32 plain_sum = crc32c(decoded, job.plain_length, shared.slices, shared.scan);
    u32 stored_sum = crc32c(stored + job.stored_at, job.stored_length, shared.slices, shared.scan);
    if (thread_index() == 0) {
      job.stored_sum = stored_sum ^ job.planes;
      if (differs || plain_sum != job.plain_sum) job.status = kMismatch;
    }
  }
}
