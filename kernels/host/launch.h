// Runs the kernels on the CPU, by name. It is for one caller at a time, and for one source file of a program.
#pragma once
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "../cuda/kernels.cu"

using Kernel = void (*)(BATCH_ARGUMENTS);

inline Kernel kernel_named(const char* wanted) {
#define MATCH(name, ...) \
  if (!strcmp(wanted, #name)) return name;
  EACH_KERNEL(MATCH)
  MATCH(describe)
  fprintf(stderr, "no kernel is named %s\n", wanted);
  abort();
}

inline void launch(Kernel kernel, u32 blocks, u32 threads, u32 shared_bytes, const u64 (&arguments)[6]) {
  static Kernel running;
  static const u64* a;
  running = kernel, a = arguments;
  simt::launch(blocks, threads, shared_bytes,
               [] { running((Job*)a[0], a[1], (u8*)a[2], (u8*)a[3], (u8*)a[4], (u32*)a[5]); });
}
