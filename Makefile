CLANG ?= clang++-16
CUDA_HOME ?= /usr/local/cuda

KERNEL_SOURCES := $(sort $(wildcard kernels/cuda/*))
PTX ?= kernels/kernels.ptx
# PTX 7.0 for sm_75 loads on every card and driver that CUDA 12 supports from Turing on.
PTX_FLAGS := -x cuda --cuda-device-only --cuda-gpu-arch=sm_75 -nocudainc -nocudalib \
	-Xclang -target-feature -Xclang +ptx70 -std=c++20 -O3 -fno-strict-aliasing -Wall -Werror
CU_ENV := CGO_ENABLED=1 CGO_CFLAGS="-w -I$(CUDA_HOME)/include" \
	CGO_LDFLAGS="-L$(CUDA_HOME)/lib64/stubs -L$(CUDA_HOME)/lib/stubs"

.PHONY: build build-cu test test-cu lint kernels kernelbench fsbench

build:
	CGO_ENABLED=0 go build -o bin/gpufs ./cmd/gpufs

# The gorgonia.org/cu binding needs CUDA 12's headers, and a driver to start.
build-cu:
	$(CU_ENV) go build -tags cu -o bin/gpufs-cu ./cmd/gpufs

test:
	scripts/test

test-cu:
	$(CU_ENV) GPUFS_REQUIRE_GPU=1 go test -tags cu $(TEST_FLAGS) ./gpu

lint:
	go vet ./...
	golangci-lint run

# The first line lets a test tell, with no compiler, whether the PTX is older than its sources.
kernels:
	$(CLANG) $(PTX_FLAGS) $(KERNEL_FLAGS) -S -o $(PTX).new kernels/cuda/kernels.cu
	{ echo "// sources sha256 $$(cat $(KERNEL_SOURCES) | sha256sum | cut -d' ' -f1)"; cat $(PTX).new; } > $(PTX)
	rm $(PTX).new

kernelbench:
	CGO_ENABLED=0 go build -o bin/kernelbench ./internal/cmd/kernelbench

fsbench: build
	CGO_ENABLED=0 go build -o bin/fsbench ./internal/cmd/fsbench
