// Package blocks owns stored blocks. It is the only package that reads or writes payloads, which are blocks as they lie
// in segments. It knows nothing of files, and does not decide which blocks are in use.
//
// Writing is Compress followed by Append. Reading has five forms:
//
//   - StartRead and Prefetch decode through the read cache, for reads of files.
//   - Decode bypasses the cache, for jobs that visit each block once. DecodeInCache does the same in memory that it
//     borrows from the cache.
//   - ReadPayloads returns blocks as stored, for the cleaner and for copies.
//   - A Handover puts blocks as stored into a client's memory, and leaves all checks to that client.
//   - Verify only checks blocks as stored, past all caches, for a scrub.
//
// The first two decode a delta by reading its bases too (delta.go). The caller need not know that a block is one.
//
// In an encrypted store, Append seals payloads (seal.go) and every read opens them (unseal.go). Callers never see ciphertext.
//
// A read through the cache gets a damaged block from a backup, if the volume has one (rescue.go).
//
// # Invariants
//
// Any other read returns bytes that match the block's checksum, or an error. Only proven damage is reported as damage: a block
// that fails its checksum is read a second time, bypassing any local cache of the store, and no failure is cached. A damaged
// base is damage of each delta that needs it, and the error names the base.
//
// A segment is not removed while it is pinned. An append pins its segment until the caller has committed the new
// blocks, and a read pins it until the payload is in memory. If the cleaner has moved a block and removed its segment
// since the caller looked the block up, the read finds it again by its id. Callers therefore never see a move. Nor do
// they see that a delta was rewritten, and its base freed, during the read.
//
// # Locks
//
// The cache, the pins, the streams, the neighbours, the sealers and the scratch memory each have a mutex. None is held during I/O or together with another, and callers
// may hold any lock of their own when they call StartRead or Prefetch. Calls that wait or do I/O must be made without locks.
// The mutex of the flushes is held during a flush, and only other flushes, SealSegment and EndSegments wait for it.
package blocks
