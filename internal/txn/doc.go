// Package txn makes changes durable. It owns the log (a checkpoint and the journal after it), the index over that log,
// and the claims on disk space. It is the only package that writes block maps, reference counts and totals. Other
// packages ask for such changes with typed edits: a FileEdit from the file layer, or a method of Edit from a job.
//
// # Epochs and commits
//
// Time is divided into epochs, and one commit makes one epoch durable, whole. A change to files runs inside Update, which
// keeps the current epoch open. A commit (commit.go) then takes these steps:
//
//  1. With changes shut out, it ends the epoch, and the file layer freezes what the epoch changed. New changes go to
//     the next epoch from here on.
//  2. It waits until the epoch's blocks are in segments, and flushes the segments.
//  3. It applies the edits to block maps, reference counts and totals. Readers cannot tell, since the frozen changes
//     still hide those records.
//  4. It appends the changed records to the journal and flushes that. The commit is now durable.
//  5. The file layer drops the frozen changes.
//
// Callers of Sync that arrive during a commit all share the next one. The index file follows later (indexfile.go).
//
// An epoch that has only small writes can be made durable in part, without a commit, through the intent log (intents.go).
// If only the daemon dies, the redo log brings back the epochs that were not committed (redo.go).
//
// # Invariants
//
//   - The journal never names a byte that is not durable, so a crash leaves the volume as it was at the end of some epoch,
//     or at the moment of the intent log's last record.
//   - A block's reference count is the number of slots that name it in all pages of block maps, live or kept for
//     snapshots, plus the number of deltas that have it as a base (refcount.go).
//   - A delta is deeper than each of its bases, and no deeper than index.MaxDepth (deltas.go).
//   - The stored usage of each quota is the sum over the records of its inodes (quotas.go).
//   - A change is accepted only after the disk space for storing it has been claimed (claims.go).
//   - A commit that has begun is never cancelled. If it fails, the volume becomes read-only and nothing is retried.
//   - The work in one commit is bounded. An epoch that grows too large is committed early, and jobs commit in steps.
//     The exceptions are Adopt, which has the volume to itself, AddSnapshot beside a large file that is open but
//     deleted, and the rare repair in correctStoredBytes.
//
// # Locks
//
// In the order in which they are taken:
//
//	enabling       one call that enables format features (features.go)
//	flushing       one user of the index file: a flush, a compaction, or the start of a view
//	committing     one commit, or one append to the intent log; guards committedState
//	checkpointing  one writer of a checkpoint
//	gate           shared by every Update, and exclusive to end an epoch
//
// The first four are held during I/O, so a context can end the wait for them, and nobody waits for them inside
// Update or during a read. The gate is held only for work in memory and lookups in the index. The file layer's
// locks come after the gate. All other mutexes here are leaves.
package txn
