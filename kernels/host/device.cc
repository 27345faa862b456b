// A simulated GPU: the kernels, built for the CPU, serve requests from a pipe. It is a separate process so that it can
// run under AddressSanitizer. internal/testkit/hostgpu is its client.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "launch.h"

namespace {

enum Operation : u64 { kAllocate, kCopyUp, kCopyDown, kLaunch };

struct Request {
  Operation operation;
  u64 address, size;
  u64 blocks, threads, shared_bytes, arguments[6];
  char kernel[32];
};

Request request;

}  // namespace

int main() {
  while (fread(&request, sizeof request, 1, stdin) == 1) {
    void* address = reinterpret_cast<void*>(request.address);
    switch (request.operation) {
      case kAllocate:
        address = memset(malloc(request.size), 0xA5, request.size);
        break;
      case kCopyUp:
        if (fread(address, 1, request.size, stdin) != request.size) return 1;
        break;
      case kCopyDown:
        fwrite(address, 1, request.size, stdout);
        break;
      case kLaunch:
        launch(kernel_named(request.kernel), request.blocks, request.threads, request.shared_bytes, request.arguments);
        break;
    }
    fwrite(&address, sizeof address, 1, stdout);
    fflush(stdout);
  }
}
