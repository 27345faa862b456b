package store

import (
	"time"

	"github.com/gpufs/gpufs/internal/crypt"
)

// These methods deal with the copies of sealed bytes that a store keeps beside the volume's own files. The rotation of a master key
// uses them. Each does nothing for a disk that keeps no such copies.

// HasSetAside reports whether anything that SetAside has kept is still there.
func (s *Store) HasSetAside() (bool, error) {
	disk, ok := s.Unlimited.(interface{ HasSetAside() (bool, error) })
	if !ok {
		return false, nil
	}
	return disk.HasSetAside()
}

// ExpireThrough returns until when the store keeps removed segments and log files up to the given numbers for followers. That is the
// zero time once they are gone. The volume must need none of them.
func (s *Store) ExpireThrough(segment, commit uint64) (time.Time, error) {
	disk, ok := s.Unlimited.(interface {
		ExpireThrough(segment, commit uint64) (time.Time, error)
	})
	if !ok {
		return time.Time{}, nil
	}
	return disk.ExpireThrough(segment, commit)
}

// ForgetBefore empties the local caches of a remote store if they may have anything from before a generation. It also removes the
// private index, unless keepIndex says that it is open and has been sealed anew.
func (s *Store) ForgetBefore(g crypt.Generation, keepIndex bool) error {
	disk, ok := s.Unlimited.(interface {
		ForgetBefore(generation uint32, keepIndex bool) error
	})
	if !ok {
		return nil
	}
	return disk.ForgetBefore(uint32(g), keepIndex)
}
