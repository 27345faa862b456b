CLANG ?= clang++-16
CUDA_HOME ?= /usr/local/cuda

KERNEL_SOURCES := $(sort $(wildcard kernels/cuda/*))
PTX ?= kernels/kernels.ptx
# PTX 7.0 for sm_75 loads on every card and driver that CUDA 12 supports from Turing on.
PTX_FLAGS := -x cuda --cuda-device-only --cuda-gpu-arch=sm_75 -nocudainc -nocudalib \
	-Xclang -target-feature -Xclang +ptx70 -std=c++20 -O3 -fno-strict-aliasing -Wall -Werror
CU_ENV := CGO_ENABLED=1 CGO_CFLAGS="-w -I$(CUDA_HOME)/include" \
	CGO_LDFLAGS="-L$(CUDA_HOME)/lib64/stubs -L$(CUDA_HOME)/lib/stubs"

PREFIX ?= /usr/local
BINARY ?= bin/gpufs
NFPM ?= go run github.com/goreleaser/nfpm/v2/cmd/nfpm@v2.45.2
# ARCH is the architecture of the Debian package: amd64 or arm64.
ARCH ?= $(shell go env GOARCH)
MAINTAINER ?= The gpufs developers <gpufs@users.noreply.github.com>
SOURCE_DATE_EPOCH ?= $(shell date +%s)
SHARE = $(DESTDIR)$(PREFIX)/share

.PHONY: all build manual install uninstall deb build-cu test test-cu lint lint-go lint-python check-api kernels kernelbench fsbench

all: build manual

build:
	CGO_ENABLED=0 go build -o bin/gpufs ./cmd/gpufs

# manual generates the man pages and the shell completions.
manual:
	rm -rf bin/share && mkdir -p bin/share
	CGO_ENABLED=0 go build -tags manual -o bin/share/gpufs ./cmd/gpufs
	bin/share/gpufs manual bin/share
	for shell in bash zsh fish; do bin/share/gpufs completion $$shell > bin/share/$$shell || exit; done
	mv bin/share/gpufs bin/share/made-by

# install builds these only if they are missing, so that `sudo make install` does not need Go in root's PATH.
bin/gpufs:
	$(MAKE) build
bin/share/made-by:
	$(MAKE) manual

# mount(8) looks for its helpers only in /sbin, whatever the prefix. They are links to HELPER_TARGET.
HELPER_DIR ?= /sbin
HELPER_TARGET ?= $(PREFIX)/bin/gpufs
HELPERS := mount.gpufs mount.fuse.gpufs umount.fuse.gpufs
UNITS := gpufs@.service gpufs-backup@.service gpufs-backup@.timer

install: $(BINARY) bin/share/made-by
	install -D $(BINARY) "$(DESTDIR)$(PREFIX)/bin/gpufs"
	mkdir -p "$(DESTDIR)$(HELPER_DIR)"
	for helper in $(HELPERS); do ln -sf "$(HELPER_TARGET)" "$(DESTDIR)$(HELPER_DIR)/$$helper" || exit; done
	for unit in $(UNITS); do sed 's|@BINDIR@|$(PREFIX)/bin|' packaging/$$unit | \
		install -Dm644 /dev/stdin "$(DESTDIR)$(PREFIX)/lib/systemd/system/$$unit" || exit; done
	install -Dm644 -t "$(SHARE)/man/man1" bin/share/*.1
	install -Dm644 -t "$(SHARE)/man/man8" packaging/mount.gpufs.8
	for helper in $(filter-out mount.gpufs,$(HELPERS)); do \
		echo .so man8/mount.gpufs.8 | install -m644 /dev/stdin "$(SHARE)/man/man8/$$helper.8" || exit; done
	install -Dm644 -t "$(SHARE)/doc/gpufs" README.md
	install -Dm644 -t "$(SHARE)/doc/gpufs/docs" docs/*
	install -Dm644 -t "$(SHARE)/gpufs" packaging/monitoring/alerts.yml packaging/monitoring/dashboard.json
	install -Dm644 bin/share/bash "$(SHARE)/bash-completion/completions/gpufs"
	install -Dm644 bin/share/zsh "$(SHARE)/zsh/$(if $(filter /usr,$(PREFIX)),vendor-completions,site-functions)/_gpufs"
	install -Dm644 bin/share/fish "$(SHARE)/fish/vendor_completions.d/gpufs.fish"

uninstall:
	rm -f "$(DESTDIR)$(PREFIX)/bin/gpufs"
	for unit in $(UNITS); do rm -f "$(DESTDIR)$(PREFIX)/lib/systemd/system/$$unit"; done
	for helper in $(HELPERS); do rm -f "$(DESTDIR)$(HELPER_DIR)/$$helper" "$(SHARE)/man/man8/$$helper.8"; done
	cd "$(SHARE)" && rm -rf man/man1/gpufs.1 man/man1/gpufs-*.1 doc/gpufs gpufs \
		bash-completion/completions/gpufs zsh/*/_gpufs fish/vendor_completions.d/gpufs.fish

# A version such as v1.2.0-0.20260101-abc becomes 1.2.0~0.20260101~abc, which dpkg sorts as Go does.
PACKAGE_VERSION = $$(bin/share/made-by --version | sed -E 's/^gpufs version v?//; s/,.*//; s/\(devel\)/0.0.0/; y/-/~/')
FILL_IN = sed "s|@ARCH@|$(ARCH)|; s|@VERSION@|$(PACKAGE_VERSION)|; s|@MAINTAINER@|$(MAINTAINER)|; \
	s|@DATE@|$$(date -uRd @$(SOURCE_DATE_EPOCH))|"

# A Debian package must not put files in /sbin, because that is usually a link to /usr/sbin. On systems where it is not,
# packaging/postinst adds the links.
deb: manual
	rm -rf bin/package bin/gpufs_*_$(ARCH).deb
	CGO_ENABLED=0 GOARCH=$(ARCH) go build -trimpath -ldflags=-s -o bin/$(ARCH)/gpufs ./cmd/gpufs
	umask 022 && $(MAKE) install BINARY=bin/$(ARCH)/gpufs DESTDIR=bin/package PREFIX=/usr \
		HELPER_DIR=/usr/sbin HELPER_TARGET=../bin/gpufs
	$(FILL_IN) packaging/changelog | install -m644 /dev/stdin bin/package/usr/share/doc/gpufs/changelog
	gzip -9n bin/package/usr/share/man/*/* bin/package/usr/share/doc/gpufs/changelog
	$(FILL_IN) packaging/nfpm.yaml > bin/nfpm.yaml
	$(NFPM) package --config bin/nfpm.yaml --packager deb --target bin/

# The gorgonia.org/cu binding needs CUDA 12's headers to build, and its binary does not start without a driver.
build-cu:
	$(CU_ENV) go build -tags cu -o bin/gpufs-cu ./cmd/gpufs

test:
	scripts/test

test-cu:
	$(CU_ENV) GPUFS_REQUIRE_GPU=1 go test -tags cu $(TEST_FLAGS) ./gpu

lint: lint-go lint-python

lint-python:
	python=$$(scripts/python-env) && "$$python" -m ruff check && "$$python" -m ruff format --check && "$$python" -m mypy

lint-go:
	go vet ./...
	go run ./scripts/archcheck
	golangci-lint run

check-api:
	scripts/check-api

# The PTX starts with a hash of its sources, so that a test can detect a stale file without a compiler.
kernels:
	$(CLANG) $(PTX_FLAGS) $(KERNEL_FLAGS) -S -o $(PTX).new kernels/cuda/kernels.cu
	{ echo "// sources sha256 $$(cat $(KERNEL_SOURCES) | sha256sum | cut -d' ' -f1)"; cat $(PTX).new; } > $(PTX)
	rm $(PTX).new

kernelbench:
	CGO_ENABLED=0 go build -o bin/kernelbench ./benchmarks/kernelbench

fsbench: build
	CGO_ENABLED=0 go build -o bin/fsbench ./benchmarks/fsbench
