// The entry points, in the order of internal/launch.
#include "lz4_decode.cuh"
#include "lz4_encode.cuh"
#include "pack.cuh"
#include "verify.cuh"

// Name, body, threads, thread blocks to leave registers for, shared memory, scratch for each thread block.
#define EACH_KERNEL(X)                                                                           \
  X(lz4_encode_wide, lz4_encode_batch<WideMatcher>, kMatchThreads, 1, WideMatcher::Shared,       \
    sizeof(WideMatcher::Scratch))                                                                \
  X(lz4_encode_narrow, lz4_encode_batch<NarrowMatcher>, kMatchThreads, 1, NarrowMatcher::Shared, \
    sizeof(NarrowMatcher::Scratch))                                                              \
  X(lz4_decode, lz4_decode_batch, kDecodeThreads, 4, Lz4DecodeShared, sizeof(Lz4DecodeScratch))  \
  X(pack, pack_batch, kPackThreads, 1, PackShared, 0)                                            \
  X(verify, verify_batch, kCrcThreads, 1, VerifyShared, 0)

#define DEFINE(name, body, threads, blocks, Shared, scratch_bytes) \
  KERNEL(threads, blocks) name(BATCH_ARGUMENTS) { body(jobs, count, plain, stored, scratch, ticket); }
EACH_KERNEL(DEFINE)

struct Needs {
  u32 threads, shared_bytes, scratch_bytes;
};

// Tells the host what each kernel needs, so that those numbers stand in one place.
KERNEL(kWarp, 1) describe(Job*, u64, u8* plain, u8*, u8*, u32*) {
  if (thread_index() != 0) return;
  Needs* needs = reinterpret_cast<Needs*>(plain);
#define DESCRIBE(name, body, threads, blocks, Shared, scratch_bytes) \
  *needs++ = {threads, sizeof(Shared), scratch_bytes};
  EACH_KERNEL(DESCRIBE)
}
