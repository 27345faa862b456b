// Computes and checks the checksums of a direct transfer, whose plain bytes are never on the host.
#pragma once
#include "crc.cuh"

DEVICE bool my_share_is_zero(const u8* bytes, u32 length) {
  for (u32 i = thread_index(); i < length / 16; i += kCrcThreads) {
    Bytes16 words = reinterpret_cast<const Bytes16*>(bytes)[i];
    if (words[0] | words[1] | words[2] | words[3]) return false;
  }
  u32 in_tail = length / 16 * 16 + thread_index();
  return in_tail >= length || bytes[in_tail] == 0;
}

// Runs before an encoder. It sets the plain checksum of each job, or its status if the block is all zeros.
DEVICE void sum_plain_batch(BATCH_ARGUMENTS) {
  auto& shared = start_crc<Crc32c>();
  for (JobQueue queue(ticket, count, shared.job_slot); queue.next();) {
    Job& job = jobs[queue.index];
    const u8* bytes = plain + job.plain_at;
    if (barrier_any(!my_share_is_zero(bytes, job.plain_length))) {
      u32 sum = crc<Crc32c>(bytes, job.plain_length, shared);
      if (thread_index() == 0) job.plain_sum = sum;
    } else if (thread_index() == 0) {
      job.status = kAllZeros;
    }
  }
}

// Runs before the decoders. It checks each payload's checksum, and copies the blocks that need no decoder to `plain`.
DEVICE void check_stored_batch(BATCH_ARGUMENTS) {
  auto& shared = start_crc<Crc32c>();
  for (JobQueue queue(ticket, count, shared.job_slot); queue.next();) {
    Job& job = jobs[queue.index];
    if (job.status != kDone) continue;
    const u8* payload = stored + job.stored_at;
    bool intact = crc<Crc32c>(payload, job.stored_length, shared) == job.stored_sum;
    if (job.codec == kPlain) copy_aligned<kCrcThreads>(plain + job.plain_at, payload, job.stored_length);
    if (!intact && thread_index() == 0) job.status = kDamaged;
  }
}

// Runs after the decoders and `join`. It checks each block's plain checksum, and zeroes the bytes between the block's
// end and the next job's plain_at. So `jobs` must have one more entry, whose plain_at is the end of the last block's
// room.
DEVICE void check_plain_batch(BATCH_ARGUMENTS) {
  auto& shared = start_crc<Crc32c>();
  for (JobQueue queue(ticket, count, shared.job_slot); queue.next();) {
    Job& job = jobs[queue.index];
    u8* bytes = plain + job.plain_at;
    u32 length = job.plain_length, aligned_end = 16 * divide_up(length, 16);
    if (length + thread_index() < aligned_end) bytes[length + thread_index()] = 0;
    clear_aligned<kCrcThreads>(bytes + aligned_end, jobs[queue.index + 1].plain_at - job.plain_at - aligned_end);
    if (job.status != kDone) continue;
    if (crc<Crc32c>(bytes, length, shared) != job.plain_sum && thread_index() == 0) job.status = kMismatch;
  }
}

// ZipPiece is part of a record of a ZIP file, at any address and of any length. The XOR of the sums of a record's
// pieces is the record's CRC-32.
struct ZipPiece {
  const u8* bytes;
  u64 length;
  u64 following;  // the number of the record's bytes after this piece
  u32 sum;        // must start as zero
};

// `jobs` is an array of ZipPiece. The thread blocks take turns with stretches of kMaxBlock bytes, across all pieces.
DEVICE void sum_for_zip_batch(BATCH_ARGUMENTS) {
  auto& shared = start_crc<Crc32>();
  barrier();
  u64 stretch = block_index();
  for (ZipPiece *piece = reinterpret_cast<ZipPiece*>(jobs), *end = piece + count; piece < end; piece++) {
    u64 stretches = (piece->length + kMaxBlock - 1) / kMaxBlock;
    for (; stretch < stretches; stretch += grid_size()) {
      u64 rest = piece->length - stretch * kMaxBlock;
      u32 length = rest < kMaxBlock ? rest : kMaxBlock;
      u32 sum = crc<Crc32>(piece->bytes + stretch * kMaxBlock, length, shared);
      if (thread_index() == 0) atomic_xor(&piece->sum, crc_followed_by<Crc32>(sum, rest - length + piece->following));
    }
    stretch -= stretches;
  }
}
