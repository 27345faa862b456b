// Package volume is the filesystem as a Go API: files and directories in a store, with snapshots, copies and checks. It
// knows neither FUSE nor CUDA.
//
// It is a facade. It owns no state and no locks of its own, except that it assembles the internal layers and closes them
// in the right order. Open makes one of three kinds of volume:
//
//   - A writer has the transaction layer (internal/txn) over the stored blocks (internal/blocks), the file layer
//     (internal/vfs) above that, and jobs that run in the background (internal/jobs).
//   - A reader has the same layers, runs nothing in the background, and refuses every change.
//   - A follower is a reader of a bucket. It also applies the commits of a writer on another machine (internal/follow).
//
// The exported types here are the stable API, so they are declared here and converted, and the internal ones may change.
// An operation that only gpufs itself needs is not exported: it is a method of privateVolume, which internal/private lists.
//
// Calls that can wait use the context of the Volume or File, which WithContext sets.
package volume
