// Package features owns the store's format version and its format features. It imports nothing else of the storage
// layers, has no locks, and all its values are immutable.
//
// A feature is a named addition to the format, such as a new field or table. A store lists the features that it may use,
// in its superblock and in its log. These rules keep every binary safe with every store:
//
//   - A store with no features is exactly what the first release reads and writes.
//   - A new store has all features but Encryption. An existing store gets one only when a user asks for it, and never loses one.
//   - A feature is durable in the superblock, and then in the log, before anything uses it. Enabling is finished by the
//     next writer if a crash interrupts it, and is safe to repeat.
//   - The list holds each feature's name and class beside its bit, so a binary can name a feature that it does not know.
//   - Whatever a binary does not know is reported as ErrUnknown, never as damage, so that nothing tries to repair it.
//
// To add a feature, give it the next bit in this file and an entry in known, and describe it in docs/format.md.
package features

import (
	"errors"
	"fmt"
	"strings"

	"github.com/gpufs/gpufs/internal/text/spelling"
)

// FormatVersion changes only for something that a feature cannot express, such as a new way to list the features.
const FormatVersion = 1

// Class says what a binary may do with a store that has a feature which the binary does not know.
type Class uint8

// Stores hold these numbers. Any other number counts as Incompatible.
const (
	// Incompatible means that the binary must refuse the store.
	Incompatible Class = 0
	// ReadCompatible means that the binary may read the files, and skip the tables, fields and inode flags that it does
	// not know. It must not write, check or copy the store.
	ReadCompatible Class = 1
)

func (c Class) String() string {
	if c == ReadCompatible {
		return "read-compatible"
	}
	return "incompatible"
}

// Feature is one addition to the format. Its bit, class and name never change once it is released.
type Feature struct {
	Bit   uint8
	Class Class
	// Name is empty if a superblock has the bit but does not list it.
	Name string
}

// FileFlags lets an inode be immutable or append-only. A reader can ignore those flags, but a writer must enforce them.
var FileFlags = Feature{Bit: 0, Class: ReadCompatible, Name: "file-flags"}

// Floats lets a block have the codec for floating-point numbers.
var Floats = Feature{Bit: 1, Class: Incompatible, Name: "floats"}

// Deltas lets a block be stored as its difference from other blocks. A store that has it also has Floats.
var Deltas = Feature{Bit: 2, Class: Incompatible, Name: "deltas"}

// IntentLog lets the newest writes be durable in a file of their own, which a reader must replay after a crash.
var IntentLog = Feature{Bit: 3, Class: Incompatible, Name: "intent-log"}

// Quotas keeps the usage of each user, group and directory quota, and their limits. A writer must keep those up to date.
var Quotas = Feature{Bit: 4, Class: ReadCompatible, Name: "quotas"}

// Retention lets a store have settings, and lets a snapshot say who made it. The snapshot schedule and kept copies need both.
var Retention = Feature{Bit: 6, Class: ReadCompatible, Name: "retention"}

// ChangeLists indexes the history by commit, and lets an inode say where its name is. A reader can ignore both.
var ChangeLists = Feature{Bit: 5, Class: ReadCompatible, Name: "change-lists"}

// Encryption seals the payloads, the log and the index. A store has it from its creation, or never.
var Encryption = Feature{Bit: 7, Class: Incompatible, Name: "encryption"}

// known has the features of this binary, and what each gives a user.
var known = map[Feature]string{
	FileFlags:   "immutable and append-only files (chattr +i and +a)",
	Floats:      "a smaller and faster codec for model weights and other floating-point numbers",
	Deltas:      "files stored as differences from similar files (gpufs delta)",
	Quotas:      "limits on the bytes and files of a user, a group or a directory (gpufs quota)",
	IntentLog:   "a faster fsync after small writes, in a folder",
	ChangeLists: "comparing and deleting snapshots in time that grows only with the changes",
	Retention:   "scheduled snapshots (gpufs snapshot schedule) and backups that keep earlier copies (gpufs copy --keep)",
	Encryption:  "contents, names and attributes that only a key can read (-o encrypt)",
}

// Known reports whether this binary implements the feature.
func (f Feature) Known() bool { return known[f] != "" }

// Description says what the feature gives a user.
func (f Feature) Description() string {
	if !f.Known() {
		return "unknown to this gpufs"
	}
	return known[f]
}

func (f Feature) String() string {
	if f.Name == "" {
		return fmt.Sprintf("number %d", f.Bit)
	}
	return f.Name
}

// All returns the features that every new store gets, and that an older store can be given.
func All() Set { return Implemented().Without(Of(Encryption)) }

// Implemented returns the features of this binary.
func Implemented() Set {
	var all Set
	for f := range known {
		all = all.Union(Of(f))
	}
	return all
}

// Named returns the feature of this binary that has a name.
func Named(name string) (Feature, bool) {
	for f := range known {
		if f.Name == name {
			return f, true
		}
	}
	return Feature{}, false
}

// ErrEncryptionIsFixed is the answer to an attempt to encrypt an existing store.
var ErrEncryptionIsFixed = errors.New("only a new store can be encrypted; " +
	"make an encrypted copy with gpufs copy STORE NEW_STORE --to-key-file FILE")

// Parse reads a list of names that a user typed, separated by commas, or the word "all". It ignores letter case, and takes
// a space or an underscore in a name for a hyphen.
func Parse(typed string) (Set, error) {
	choices := append(All().Names(), "all")
	var chosen Set
	for item := range strings.SplitSeq(typed, ",") {
		name := strings.Join(strings.Fields(strings.ToLower(strings.ReplaceAll(item, "_", " "))), "-")
		if name == "" {
			continue
		}
		if name == Encryption.Name {
			return Set{}, ErrEncryptionIsFixed
		}
		named := All().filter(func(f Feature) bool { return name == "all" || name == f.Name })
		if named.Empty() {
			return Set{}, fmt.Errorf("there is no feature %q; %s", strings.TrimSpace(item), spelling.Advice(name, choices...))
		}
		chosen = chosen.Union(named)
	}
	if chosen.Empty() {
		return Set{}, fmt.Errorf("no feature is named; use one of %s", strings.Join(choices, ", "))
	}
	return chosen.WithPrerequisites(), nil
}

// WithPrerequisites returns the set together with the features that its members build on.
func (s Set) WithPrerequisites() Set {
	if s.Has(Deltas) {
		return s.Union(Of(Floats))
	}
	return s
}

// Require returns nil if a store with these features has the given one, and otherwise an error that says how to enable it.
func (s Set) Require(f Feature) error {
	if s.Has(f) {
		return nil
	}
	return Missing(f, "MOUNTPOINT")
}

// Missing returns the error for a mounted store that lacks a feature.
func Missing(f Feature, mountpoint string) error {
	return fmt.Errorf("the store lacks the format feature %v; run gpufs features %s --enable %[1]v, "+
		"after which older releases of gpufs may refuse the store", f, mountpoint)
}

// ErrUnknown marks a store that is sound as far as this binary can tell, but that uses something which it does not know.
// Its text is the cure, so it ends the message that wraps it.
var ErrUnknown = errors.New("install a newer gpufs")

// Unknown returns an ErrUnknown that names a part of the format, such as `table "z"`.
func Unknown(what string) error {
	return fmt.Errorf("the store uses %s, which this gpufs does not know; %w", what, ErrUnknown)
}

// CheckVersion returns an ErrUnknown for a format version that is newer than this binary's.
func CheckVersion(version uint32) error {
	if version > FormatVersion {
		return fmt.Errorf("it has format version %d, and this gpufs reads up to %d; %w", version, FormatVersion, ErrUnknown)
	}
	return nil
}
