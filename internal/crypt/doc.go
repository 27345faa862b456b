// Package crypt owns the keys of an encrypted store: its master keys, the keys that are derived from them, and the slots
// through which a user's secret unlocks them. It imports nothing else of the storage layers. docs/format.md specifies the bytes.
//
// A Keyring is safe for concurrent use. Deriving a key takes no lock. Changes are serialized by one mutex, and each is durable in
// the key file before any caller can see it.
package crypt
