// Package index holds a volume's metadata: inodes, names, block maps, and the place and size of each block. It owns the
// encoding of these records, which docs/format.md describes, and the bbolt file that makes them quick to look up.
//
// # How a change moves
//
// A change goes into a Batch, and is visible at once through an overlay in memory. The caller writes the batch to its
// journal and then calls Committed. Flush later moves committed changes into bbolt, sorted and in large transactions.
// So the bbolt file is never ahead of the log, and a lost file can be rebuilt from the log.
//
// There are three ways to read. The Index itself shows every change. Durable shows only committed changes. A View shows
// one commit, whatever happens afterwards.
//
// # The file
//
// A layout arranges the records in bbolt. The plain one stores each record under its key. That of an encrypted store keeps a
// tree of sealed nodes there instead (sealedlayout.go). Nothing above the layout knows which it has.
//
// # Locks
//
// The order is Index.growthMu, Index.fileMu, and then either Index.overlayMu or Index.mu, never both. No lock is held
// while a callback runs. No lookup or commit waits for a scan, a flush or a compaction: scans read a page at a time, and
// a View keeps its bbolt transaction without any lock of the index. The mutex of a plain file's spareReader comes after
// Index.fileMu. A write to the file holds it throughout, so lookups only try it.
//
// # Invariants
//
//   - A read returns the right answer or ErrDamaged. That includes the answer that a record does not exist
//     (chain.go, sealedlayout.go).
//   - A table, field or flag that this binary does not know is features.ErrUnknown, and never ErrDamaged (format.go).
//   - Inode numbers, block ids and directory offsets are never reused.
//   - The pages of blocks that one BlockTable saves, or one commit replays, become visible together.
package index
