package features

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// Set is a set of features, which may include some that this binary does not know. The zero value is empty, and two sets
// can be compared with ==.
type Set struct {
	// entries is the encoded list: for each feature in order, its bit, its class, the length of its name, and the name.
	entries string
}

const (
	maxFeatures     = 64
	entryHeaderSize = 3
)

// A name comes from the store and goes to a terminal, so only plain ones are accepted. The limit on its length lets
// maxFeatures entries fit in the superblock.
var validName = regexp.MustCompile(`^[a-z0-9-]{1,32}$`)

// Of returns the set of the given features.
func Of(list ...Feature) Set {
	list = slices.SortedFunc(slices.Values(list), func(a, b Feature) int {
		return cmp.Or(cmp.Compare(a.Bit, b.Bit), cmp.Compare(a.Name, b.Name), cmp.Compare(a.Class, b.Class))
	})
	var entries []byte
	for _, f := range slices.Compact(list) {
		entries = append(entries, f.Bit, byte(f.Class), byte(len(f.Name)))
		entries = append(entries, f.Name...)
	}
	return Set{string(entries)}
}

// List returns the features in the order of their bits.
func (s Set) List() []Feature {
	var list []Feature
	for rest := s.entries; rest != ""; {
		var first Feature
		first, rest = cutEntry(rest)
		list = append(list, first)
	}
	return list
}

func cutEntry(entries string) (first Feature, rest string) {
	end := entryHeaderSize + int(entries[2])
	return Feature{Bit: entries[0], Class: Class(entries[1]), Name: entries[entryHeaderSize:end]}, entries[end:]
}

// Names returns the features' names in the order of their bits. The result is never nil.
func (s Set) Names() []string {
	names := []string{}
	for _, f := range s.List() {
		names = append(names, f.String())
	}
	return names
}

// String returns the names as Parse takes them.
func (s Set) String() string { return strings.Join(s.Names(), ",") }

// Empty reports whether the set has no feature.
func (s Set) Empty() bool { return s.entries == "" }

// Has reports whether the set has the feature. It does not allocate, since every new name of a file asks it.
func (s Set) Has(f Feature) bool {
	for rest := s.entries; rest != ""; {
		var first Feature
		first, rest = cutEntry(rest)
		if first == f {
			return true
		}
	}
	return false
}

// Union returns the features that are in either set.
func (s Set) Union(other Set) Set { return Of(append(s.List(), other.List()...)...) }

// Without returns the features of s that the other set lacks.
func (s Set) Without(other Set) Set { return s.filter(func(f Feature) bool { return !other.Has(f) }) }

// Unknown returns the features that this binary does not implement.
func (s Set) Unknown() Set { return s.Without(Implemented()) }

func (s Set) filter(keep func(Feature) bool) Set {
	return Of(slices.DeleteFunc(s.List(), func(f Feature) bool { return !keep(f) })...)
}

// CheckReadable returns an ErrUnknown that names the features which keep this binary from reading the store, or nil.
func (s Set) CheckReadable() error {
	blocking := s.Unknown().filter(func(f Feature) bool { return f.Class != ReadCompatible })
	if blocking.Empty() {
		return nil
	}
	return Unknown(blocking.phrase())
}

// CheckKnown returns an ErrUnknown unless this binary knows every feature, as it must to write, check or copy the store.
func (s Set) CheckKnown() error {
	if err := s.CheckReadable(); err != nil {
		return err
	}
	unknown := s.Unknown()
	if unknown.Empty() {
		return nil
	}
	return fmt.Errorf("the store uses %s, which this gpufs does not know, so it can only mount the store with -o ro or export it; %w",
		unknown.phrase(), ErrUnknown)
}

// MissingError is for the target of a copy that lacks features of its source.
type MissingError struct{ Features Set }

func (e *MissingError) Error() string {
	return fmt.Sprintf("the target lacks %s of the source; run gpufs features --enable %v on the target", e.Features.phrase(), e.Features)
}

// CheckCopy returns an error unless this binary can copy a store with the source's features to one with the target's. A copy
// never adds a feature to an existing target, since that could lock an older gpufs out of the backup. Each of the two
// stores may be encrypted or plain.
func CheckCopy(source, target Set) error {
	if err := source.CheckKnown(); err != nil {
		return err
	}
	if missing := source.Without(target).Without(Of(Encryption)); !missing.Empty() {
		return &MissingError{missing}
	}
	return nil
}

// phrase returns "the feature a" or "the features a, b".
func (s Set) phrase() string {
	names := s.Names()
	if len(names) == 1 {
		return "the feature " + names[0]
	}
	return "the features " + strings.Join(names, ", ")
}

// Bits returns a word with the bit of each feature set.
func (s Set) Bits() (bits uint64) {
	for _, f := range s.List() {
		bits |= 1 << f.Bit
	}
	return bits
}

// WithBits adds a nameless, incompatible feature for each of the bits that the set lacks.
func (s Set) WithBits(bits uint64) Set {
	list := s.List()
	bits &^= s.Bits()
	for bit := range uint8(maxFeatures) {
		if bits>>bit&1 != 0 {
			list = append(list, Feature{Bit: bit})
		}
	}
	return Of(list...)
}

// Encode returns the list as a store holds it: a byte with the number of features, and then their entries.
func (s Set) Encode() []byte { return append([]byte{byte(len(s.List()))}, s.entries...) }

var errMalformed = errors.New("the list of features is malformed")

// Decode reads what Encode returned, and returns the bytes that follow it.
func Decode(raw []byte) (s Set, rest []byte, err error) {
	if len(raw) == 0 {
		return Set{}, nil, errMalformed
	}
	var list []Feature
	rest = raw[1:]
	for range raw[0] {
		if len(rest) < entryHeaderSize || len(rest) < entryHeaderSize+int(rest[2]) {
			return Set{}, nil, errMalformed
		}
		end := entryHeaderSize + int(rest[2])
		f := Feature{Bit: rest[0], Class: Class(rest[1]), Name: string(rest[entryHeaderSize:end])}
		inOrder := len(list) == 0 || list[len(list)-1].Bit < f.Bit
		if f.Bit >= maxFeatures || !inOrder || !validName.MatchString(f.Name) {
			return Set{}, nil, errMalformed
		}
		list, rest = append(list, f), rest[end:]
	}
	return Of(list...), rest, nil
}
