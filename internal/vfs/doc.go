// Package vfs is the file layer: inodes, names, attributes and dirty data. It knows neither FUSE nor the GPU. It reads
// committed records from the index, reads stored blocks through package blocks, and makes every change inside
// txn.Update.
//
// # The path of a write
//
// File.WriteAt (write.go) claims disk space, takes write buffers and copies the data into them. It then adds the new
// blocks to the file's dirty layer (layer.go), which hides the older blocks below it. Full blocks are submitted to
// writeback (writeback.go), which compresses them in batches and appends them to segments. A commit freezes the dirty
// layers and turns them into edits of the block maps (commit.go).
//
// Blocks that a client has compressed itself skip writeback, and enter the dirty layer already stored (writestored.go).
//
// Changes to names and extended attributes need no layer. They go straight into the epoch's batch of index records.
//
// Every change is charged to the quotas of the files that it alters (charge.go, labels.go).
//
// A change also notes the files that delta=auto and dedup=auto must look at (pending.go).
//
// If the volume's memory is kept, each change ends by publishing a record in the redo log (trace.go). After a crash of the daemon,
// those records rebuild the layers (replay.go).
//
// # Invariants
//
//   - A change first does everything that can fail, so one that returns an error has changed nothing visible. A call that
//     is made of several changes, such as a long write or a large truncation, can stop between two of them.
//   - No lock of this package is held while waiting for the store, for disk space or for buffers. A change that finds
//     that it needs a stored block returns txn.ErrRetry, fetches the block without locks, and starts again.
//   - A node with uncommitted changes is pinned, so an evicted node can always be loaded from the index again.
//   - One change frees a bounded number of blocks. Larger ranges are freed in steps (erase.go, reclaim.go).
//
// # Locks
//
// In the order in which they are taken:
//
//	quotas.changing     one labelling, or one directory that gains or loses its quota
//	quotas.limiting     one change of limits
//	FS.moving           one move of a directory to another parent
//	FS.reclaim.running  one deleter of large files
//	txn's gate          taken by txn.Update
//	FS.names            the shape of the tree, and then one directory's entries
//	nodeTable.loading   shared to pin a node, on a follower only
//	node.mu             one inode and its layers; only a change to names and a follower's commit hold several at once
//	departures.mu       the deleted files that the kernel has yet to forget
//
// The first four are held across commits, so a context can end the wait for them. The locks of the quotas' ledger come
// last, and all other mutexes are leaves.
package vfs
