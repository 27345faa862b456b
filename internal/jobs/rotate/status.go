package rotate

import (
	"time"

	"github.com/gpufs/gpufs/internal/crypt"
)

// Status describes a store's master key. It is zero for a plain store.
type Status struct {
	// Generation is that of the key under which new data is sealed.
	Generation crypt.Generation
	// Ended is when the last rotation ended. It is zero if there has been none, and during one.
	Ended time.Time

	// Rotating is set while an older key may still open something. The fields below are otherwise zero.
	Rotating bool
	// DoneBytes of TotalBytes have been sealed anew, or deleted.
	DoneBytes, TotalBytes int64
	// Waiting names what the rotation waits for, if that will come by itself.
	Waiting string
	// Problem is why the last attempt has failed. The rotation tries again by itself.
	Problem error
}

// state is what Status is made from.
type state struct {
	record record
	// remaining counts the live bytes of the old segments.
	remaining int64
	waiting   string
	problem   error
}

func (j *Job) update(change func(*state)) {
	j.mu.Lock()
	defer j.mu.Unlock()
	change(&j.state)
}

func (j *Job) current() state {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.state
}

// Status never waits for the store.
func (j *Job) Status() Status {
	if j.keys == nil {
		return Status{}
	}
	generations := j.keys.Generations()
	s := j.current()
	status := Status{Generation: generations[len(generations)-1], Rotating: len(generations) > 1}
	if s.record.generation != status.Generation {
		s.record, s.remaining = record{}, 0
	}
	if j.txn.Follows() && s.record.ended != 0 {
		// A follower keeps the older keys in its memory.
		status.Rotating = false
	}
	if !status.Rotating {
		status.Ended = s.record.endTime()
		return status
	}
	status.TotalBytes, status.DoneBytes = s.record.bytes, max(s.record.bytes-s.remaining, 0)
	status.Waiting, status.Problem = s.waiting, s.problem
	return status
}

// load takes the state from the index.
func (j *Job) load() {
	r := loadRecord(j.txn)
	var remaining int64
	if r.generation != 0 && r.ended == 0 {
		remaining = j.liveBytesThrough(r.segment)
	}
	j.update(func(s *state) { s.record, s.remaining = r, remaining })
}

func (j *Job) liveBytesThrough(last uint64) (bytes int64) {
	// The figure only shows progress. The steps that depend on these records report an error in them.
	segments, _ := j.txn.Index.Durable().Segments()
	for number, s := range segments {
		if number <= last {
			bytes += s.LiveBytes
		}
	}
	return bytes
}
