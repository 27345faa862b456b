package blockstore

import (
	"errors"
	"slices"

	"github.com/gpufs/gpufs/internal/sys/parallel"
)

// In an object store (Disk.WriteOnce), each append creates its own segments, which are sealed and durable when it returns.

const (
	// A batch is cut into segments of up to this size, which are uploaded in parallel. Half of a full batch fits in one, even
	// if it has not shrunk and each payload has the tag of an encrypted store.
	maxObjectSize = 16<<20 + 64<<10
	// NumbersPerCommit is more than the number of segments that one commit can have. A writer numbers its segments from
	// this times its first commit, so they never collide with those of a writer that it has fenced off.
	NumbersPerCommit = 1 << 20
)

func (s *Segments) appendObjects(payloads appender, priority Priority) ([]Place, error) {
	_, limit := s.Usage()
	total := payloads.totalSize()
	count := (total + min(limit, maxObjectSize) - 1) / min(limit, maxObjectSize)
	var shares []appender
	for first, size, i := 0, int64(0), 0; i < len(payloads.sizes); i++ {
		size += payloads.sizes[i]
		if size*count >= total || i == len(payloads.sizes)-1 {
			shares, first, size = append(shares, payloads.slice(first, i+1)), i+1, 0
		}
	}
	places := make([][]Place, len(shares))
	err := parallel.Wait(len(shares), 4, func(i int) error {
		return s.space.Spend(priority, func() (err error) {
			places[i], err = s.putObject(shares[i])
			return err
		})
	})
	if err != nil {
		s.Settle(slices.Concat(places...))
		return nil, err
	}
	return slices.Concat(places...), nil
}

func (s *Segments) putObject(payloads appender) (places []Place, err error) {
	s.mu.Lock()
	g := &segment{number: s.next, full: true, pins: len(payloads.sizes)}
	s.last, s.next = s.next, s.next+1
	s.mu.Unlock()
	file, err := s.disk.Create(Name{Segment, g.number})
	if err != nil {
		return nil, err
	} else if err := errors.Join(payloads.writeTo(file, len(payloads.sizes), 0), file.Close()); err != nil {
		return nil, err
	}
	for _, size := range payloads.sizes {
		places, g.size = append(places, Place{g.number, g.size}), g.size+size
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.all[g.number], s.bytes = g, s.bytes+g.size
	return places, nil
}

// Mirror is for a follower, whose store another process writes. It sets which segments are in use now, and takes the sizes
// of those that are new. A segment that is no longer listed can still be read for as long as it exists.
func (s *Segments) Mirror(sizes map[uint64]int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.mirrored = true
	for number, g := range s.all {
		if _, used := sizes[number]; !used {
			s.bytes -= g.size
			delete(s.all, number)
		}
	}
	for number, size := range sizes {
		if s.all[number] == nil {
			s.all[number], s.bytes = &segment{number: number, size: size, full: true}, s.bytes+size
		}
	}
}
