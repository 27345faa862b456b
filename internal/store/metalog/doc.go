// Package metalog is a store's log as package txn uses it. In a plain store it passes commits and checkpoints to blockstore.Log as
// they are. In an encrypted store it seals them first. docs/format.md specifies the bytes.
//
// Sealing happens above the framing. So the checksums cover ciphertext, and blockstore tells a torn write from damage without a
// key. A part whose checksums are right and whose tag is wrong was never torn, and always counts as damage.
//
// A commit's number is used again after a crash, so it neither makes a nonce nor identifies the commit. Each commit, checkpoint
// and intent log entry is therefore sealed under a key of its own, derived from a random salt. A commit's salt is also its mark,
// and the next commit authenticates that mark. Checkpoints, the intent log and the index file name a mark too. So pieces of two
// histories never fit together, and all that can go unnoticed is a store that is wholly as it once was.
//
// The package has no locks and keeps no position. Its callers say which commit they continue from.
package metalog
