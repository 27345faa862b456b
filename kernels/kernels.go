// Package kernels embeds the PTX that `make kernels` builds from the CUDA sources in cuda/.
//
// The sources in host/ build the same kernels for the CPU, so that tests need no GPU.
package kernels

import _ "embed"

//go:embed kernels.ptx
var ptx string

// PTX returns the module that holds every kernel. Its entry points are private to this repository.
func PTX() string { return ptx }
