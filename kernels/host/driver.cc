// A library that stands in for the CUDA driver in the tests of the Python package. It has the calls that
// python/gpufs/_cuda.py makes. Its device memory is host memory, and all work is done before a call returns.
#include <mutex>

#include "launch.h"

namespace {

enum Result { kSuccess = 0, kInvalidContext = 201 };

constexpr int kMultiprocessorsAttribute = 16;

std::mutex launching;
thread_local int pushed_contexts;

Result needs_context() { return pushed_contexts > 0 ? kSuccess : kInvalidContext; }

template <class Value>
Result answer(Value* to, Value value) {
  *to = value;
  return kSuccess;
}

}  // namespace

extern "C" {

Result cuInit(u32) { return kSuccess; }
Result cuGetErrorString(int, const char** text) { return answer(text, "no context is current"); }
Result cuDeviceGet(int* device, int index) { return answer(device, index); }

// The only other attribute that is asked for is the size of shared memory.
Result cuDeviceGetAttribute(int* value, int attribute, int) {
  return answer(value, attribute == kMultiprocessorsAttribute ? 2 : 227 << 10);
}

Result cuDevicePrimaryCtxRetain(u64* context, int) { return answer(context, u64(1)); }
Result cuCtxPushCurrent_v2(u64) { return answer(&pushed_contexts, pushed_contexts + 1); }
Result cuCtxPopCurrent_v2(u64*) { return answer(&pushed_contexts, pushed_contexts - 1); }

Result cuModuleLoadData(u64*, const char*) { return needs_context(); }
Result cuModuleGetFunction(Kernel* function, u64, const char* name) { return answer(function, kernel_named(name)); }
Result cuFuncSetAttribute(Kernel, int, int) { return needs_context(); }
Result cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel, int, size_t) { return answer(blocks, 1); }

Result cuLaunchKernel(Kernel kernel, u32 blocks, u32, u32, u32 threads, u32, u32, u32 shared_bytes, u64, u64** a,
                      void**) {
  std::lock_guard lock(launching);
  launch(kernel, blocks, threads, shared_bytes, {*a[0], *a[1], *a[2], *a[3], *a[4], *a[5]});
  return needs_context();
}

Result cuMemAlloc_v2(void** address, size_t size) {
  *address = memset(malloc(size), 0xA5, size);
  return needs_context();
}

Result cuMemFree_v2(void* address) {
  free(address);
  return needs_context();
}

Result cuMemcpyAsync(void* to, const void* from, size_t size, u64) {
  memcpy(to, from, size);
  return needs_context();
}

Result cuMemHostRegister_v2(void*, size_t, u32) { return needs_context(); }
Result cuStreamCreate(u64*, u32) { return needs_context(); }
Result cuEventCreate(u64*, u32) { return needs_context(); }
Result cuEventRecord(u64, u64) { return needs_context(); }
Result cuEventSynchronize(u64) { return needs_context(); }
}
