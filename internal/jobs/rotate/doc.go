// Package rotate replaces the master key of an encrypted store, while the volume is in use.
//
// A rotation is unfinished for as long as the key file has more than one generation. It takes these steps, and each can be repeated
// after a crash:
//
//  1. The keyring makes a new key the current one.
//  2. It wipes the spare files, so that no new segment inherits old bytes. It then commits a record of the highest segment and
//     the last commit that may be under an older key (record.go).
//  3. The cleaner moves every payload out of those segments, which seals it anew, and removes them (segments.go).
//  4. A checkpoint replaces the log, and a new file replaces the index.
//  5. It removes what else has sealed bytes: spare files, retired objects and the local cache. The user must remove files that were
//     set aside.
//  6. It checks that no block is under an older key, records the end, and only then drops the older keys.
//
// So no failure loses data: at worst the old key stays, and the status says why.
//
// The lock `working` lets one goroutine take these steps, and comes before the cleaner's and txn's locks. The mutex of the status is
// a leaf.
package rotate
