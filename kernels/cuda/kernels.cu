// The kernels' entry points. Their order must match entryPoints in internal/cuda/launch, and ENTRY_POINTS in
// python/gpufs/_kernels.py.
//
// Terms used in this folder:
//   - A block is up to 64 KiB of data. One CUDA thread block processes one block at a time.
//   - A lane is one thread of a warp.
//   - A stripe is the range of consecutive positions that one thread handles.
//   - A team is the first few warps of a thread block, which have barriers of their own.
//   - A sequence is a run of literals followed by a match.
//   - A type named ...Space is working memory in shared memory.
#include "checksums.cuh"
#include "deflate_decode.cuh"
#include "deflate_encode.cuh"
#include "float_decode.cuh"
#include "float_encode.cuh"
#include "gather.cuh"
#include "lz4_decode.cuh"
#include "lz4_encode.cuh"
#include "pack.cuh"
#include "verify.cuh"
#include "zstd_decode.cuh"
#include "zstd_encode.cuh"

#define ENCODER(X, name, Layout, Encoder) \
  X(name, (encode_batch<Layout, Encoder>), kMatchThreads, 1, Layout<Encoder>::Shared, sizeof(Layout<Encoder>::Scratch))

// The columns are: name, body, threads per thread block, thread blocks per multiprocessor to leave registers for,
// shared memory layout, and scratch bytes per thread block.
// clang-format off
#define EACH_KERNEL(X) \
  ENCODER(X, lz4_encode_wide, Wide, Lz4Encoder) \
  ENCODER(X, lz4_encode_narrow, Narrow, Lz4Encoder) \
  X(lz4_decode, lz4_decode_batch, kLz4Threads, 4, Lz4DecodeShared, sizeof(Lz4DecodeScratch)) \
  ENCODER(X, zstd_encode_wide, Wide, ZstdEncoder) \
  ENCODER(X, zstd_encode_narrow, Narrow, ZstdEncoder) \
  X(zstd_decode, zstd_decode_batch, kZstdDecodeThreads, 4, ZstdDecoder::Shared, 0) \
  ENCODER(X, deflate_encode_wide, Wide, DeflateEncoder) \
  ENCODER(X, deflate_encode_narrow, Narrow, DeflateEncoder) \
  X(deflate_decode, deflate_decode_batch, kInflateThreads, 4, DeflateDecoder::Shared, 0) \
  X(join, join_batch, kMatchThreads, 1, JoinShared, 0) \
  X(pack, pack_batch<false>, kPackThreads, 1, PackShared, 0) \
  X(verify, verify_batch, kCrcThreads, 1, CrcShared, 0) \
  X(pack_all, pack_batch<true>, kPackThreads, 1, PackShared, 0) \
  X(sum_plain, sum_plain_batch, kCrcThreads, 1, CrcShared, 0) \
  X(check_stored, check_stored_batch, kCrcThreads, 1, CrcShared, 0) \
  X(check_plain, check_plain_batch, kCrcThreads, 1, CrcShared, 0) \
  X(sum_for_zip, sum_for_zip_batch, kCrcThreads, 1, CrcShared, 0) \
  X(float_encode, float_encode_batch, kFloatThreads, 16, FloatEncodeShared, 0) \
  X(float_decode, float_decode_batch, kWarp, 16, FloatDecodeShared, 0) \
  X(gather, gather_batch, kGatherThreads, 1, GatherShared, 0)
// clang-format on

#define DEFINE(name, body, threads, blocks, Shared, scratch_bytes) \
  KERNEL(threads, blocks) name(BATCH_ARGUMENTS) { body(jobs, count, plain, stored, scratch, ticket); }
EACH_KERNEL(DEFINE)

struct Requirements {
  u32 threads, shared_bytes, scratch_bytes;
};

// Reports the version of the calling convention, and then each kernel's requirements, so that the numbers are defined
// only here. It writes nothing more if the host, which passes its own version as `version`, expects another.
KERNEL(kWarp, 1) describe(Job*, u64 version, u8* plain, u8*, u8*, u32*) {
  if (thread_index() != 0) return;
  *reinterpret_cast<u32*>(plain) = kCallingConvention;
  if (version != kCallingConvention) return;
  Requirements* next = reinterpret_cast<Requirements*>(plain + sizeof(u32));
#define DESCRIBE(name, body, threads, blocks, Shared, scratch_bytes) *next++ = {threads, sizeof(Shared), scratch_bytes};
  EACH_KERNEL(DESCRIBE)
}
