// Package redo is the log of the changes that have been acknowledged, but not committed. It lies in kept memory, so it survives
// the death of the daemon, and the next daemon replays it. It does not survive a power cut.
//
// A record says what one change did, and not what was asked for: the new attributes of its inodes, its directory entries and
// extended attributes, and its blocks. So a replay makes no decision, and gives the same inode numbers, times and offsets. File data
// is not copied. A record names the write buffer that has a block, and a later record names the place of its payload.
//
// Only the binary that wrote a log reads it. A closed log is empty, and every version understands that (see header).
//
// # Invariants
//
//   - One store of a word publishes a record, ends a commit, or replaces the log after a crash. So the daemon may die at any
//     instruction, also during recovery.
//   - A change publishes its record before it releases its locks, so records are in the order of their dependencies.
//   - A write buffer is reused only after the log has stopped needing it.
//   - If the log lacks a change, it says so, and recovery then refuses all of it.
//
// # Locks
//
// Region.mu and Log.unmapping are leaves. The caller's commit lock guards the rest of the Log.
package redo
