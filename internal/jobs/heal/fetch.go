package heal

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/txn"
)

var errUnproven = fmt.Errorf("%w: nothing proves that its block of that id is the same one", ErrNotInBackup)

// goodCopy is a block from the backup that has passed all checks. Its bytes never change.
type goodCopy struct {
	plain []byte
	// stored is the backup's payload, if that is the one which the volume has lost. Otherwise it has no bytes.
	stored blocks.Payload
}

// fetched is a goodCopy, or the reason why there is none.
type fetched struct {
	goodCopy
	err error
}

// fetch returns a result for each block. A view may be older than the backup, so the failed ones get a second try in a new view.
func (j *Job) fetch(ctx context.Context, from *Source, refs []blocks.Ref) []fetched {
	results := make([]fetched, len(refs))
	var missing []int
	for i, ref := range refs {
		good, found := j.recent.find(ref.ID)
		results[i].goodCopy = good
		if !found {
			missing = append(missing, i)
		}
	}
	var stale *view
	for try := 0; try < 2 && len(missing) > 0; try++ {
		v, err := from.acquire(ctx, j.txn, stale)
		if v == nil && err == nil {
			break
		}
		var got []fetched
		if err == nil {
			got, err = j.fetchFromView(ctx, from, v, pick(refs, missing))
			from.release(v)
		}
		if err != nil {
			for _, i := range missing {
				results[i].err = err
			}
			break
		}
		var failed []int
		for k, i := range missing {
			results[i] = got[k]
			if got[k].err != nil {
				failed = append(failed, i)
				continue
			}
			j.recent.add(refs[i].ID, got[k].goodCopy)
			j.fetched.Add(1)
		}
		missing, stale = failed, v
	}
	if ctx.Err() == nil {
		j.failed.Add(int64(len(missing)))
	}
	return results
}

func pick[T any](all []T, positions []int) []T {
	picked := make([]T, len(positions))
	for k, i := range positions {
		picked[k] = all[i]
	}
	return picked
}

// request is a block to be read from a view.
type request struct {
	inBackup blocks.Ref
	// withPayload says that the volume can use the backup's payload as it is.
	withPayload bool
	position    int
}

func (j *Job) fetchFromView(ctx context.Context, from *Source, v *view, refs []blocks.Ref) ([]fetched, error) {
	lastShared, err := txn.LastSharedBlock(j.txn.Index.Durable(), v.Index.Reader)
	if err != nil {
		return nil, fmt.Errorf("%w: its history cannot be compared with this store's: %s", ErrUnavailable, err.Error())
	}
	results, table := make([]fetched, len(refs)), v.Index.BlockTable()
	var requests []request
	for i, ref := range refs {
		r, err := j.plan(ctx, v, table, lastShared, ref)
		if err != nil {
			results[i].err = err
			continue
		}
		r.position = i
		requests = append(requests, r)
	}
	if err := ctx.Err(); err != nil || len(requests) == 0 {
		return results, err
	}
	read, err := from.read(ctx, v, requests)
	if err != nil && ctx.Err() == nil {
		err = from.giveUp(v, err, j.txn.Logger())
	}
	for k := range read {
		results[requests[k].position] = read[k]
	}
	return results, err
}

// plan finds a block in a view, and makes sure that it is the same block.
func (j *Job) plan(ctx context.Context, v *view, table *index.BlockTable, lastShared index.BlockID, ref blocks.Ref) (request, error) {
	inBackup, err := table.Find(ref.ID)
	if err != nil {
		return request{}, fmt.Errorf("%w: %s", ErrUnavailable, err.Error())
	}
	if !txn.SamePlain(inBackup, ref.Block) {
		return request{}, ErrNotInBackup
	}
	same, err := v.isSameBlock(ctx, j.txn, lastShared, ref.ID)
	if err != nil {
		return request{}, err
	}
	if !same {
		return request{}, errUnproven
	}
	// A delta's payload gives the same bytes here only if its bases are the same blocks too.
	r := request{inBackup: blocks.Ref{ID: ref.ID, Block: inBackup}, withPayload: txn.SamePayload(inBackup, ref.Block)}
	for _, base := range inBackup.Bases.Blocks() {
		if r.withPayload && err == nil {
			r.withPayload, err = v.isSameBlock(ctx, j.txn, lastShared, base)
		}
	}
	return r, err
}

// read fails as a whole if the backup does not answer. It then leaves its goroutine behind.
func (s *Source) read(ctx context.Context, v *view, requests []request) ([]fetched, error) {
	errSilent := fmt.Errorf("%s has not answered within %v; check its disk or its network", s.backup.Name, maxReadTime)
	ctx, cancel := context.WithTimeoutCause(ctx, maxReadTime, errSilent)
	defer cancel()
	select {
	case s.reads <- struct{}{}:
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	var results []fetched
	var err error
	done := make(chan struct{})
	s.retain(v)
	go func() {
		results, err = v.read(requests)
		if err == nil {
			s.confirmStore(v, results)
		}
		s.release(v)
		<-s.reads
		close(done)
	}()
	select {
	case <-done:
		return results, err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// read decodes and checks blocks. Only an outage is an error.
func (v *view) read(requests []request) ([]fetched, error) {
	refs, room := make([]blocks.Ref, len(requests)), 0
	var payloads []blocks.Payload
	for i, r := range requests {
		refs[i], room = r.inBackup, room+v.Blocks.DecodeRoom(r.inBackup.Block)
		if r.withPayload {
			payloads = append(payloads, blocks.Payload{Block: r.inBackup.Block})
		}
	}
	decoded := v.Blocks.Decode(refs, make([]byte, room))
	for _, d := range decoded {
		if v.Blocks.IsOutage(d.Err) && !errors.Is(d.Err, blocks.ErrFreed) {
			return nil, d.Err
		}
	}
	payloadErrs := v.Blocks.ReadPayloads(payloads, new([]byte))

	results, table := make([]fetched, len(requests)), v.Index.BlockTable()
	for i, r := range requests {
		// The bytes are cloned so that a block which is kept for long does not keep its whole batch.
		good := goodCopy{plain: bytes.Clone(decoded[i].Plain)}
		if r.withPayload {
			if payloadErrs[0] == nil {
				good.stored = blocks.Payload{Block: payloads[0].Block, Bytes: bytes.Clone(payloads[0].Bytes)}
			}
			payloads, payloadErrs = payloads[1:], payloadErrs[1:]
		}
		err := decoded[i].Err
		if err == nil {
			err = v.confirmSegments(table, r.inBackup.Block)
		}
		if err != nil {
			results[i].err = fmt.Errorf("%w: %s", ErrNotInBackup, err.Error())
		} else {
			results[i].goodCopy = good
		}
	}
	return results, nil
}

// confirmSegments makes sure that a block and its bases were not read from files that a copy has given to other blocks meanwhile.
func (v *view) confirmSegments(table *index.BlockTable, b index.Block) error {
	confirmErr := v.Blocks.ConfirmSegment(b)
	err := blocks.EachBase(b, table.Find, func(base blocks.Ref) bool {
		if confirmErr == nil {
			confirmErr = v.Blocks.ConfirmSegment(base.Block)
		}
		return true
	})
	return errors.Join(confirmErr, err)
}

// confirmStore fails all results unless the backup is still the store that the view has opened. One that was emptied and made anew
// has other blocks in segments of the same names. In an encrypted store, those fail their tags.
func (s *Source) confirmStore(v *view, results []fetched) {
	if v.Store.Keys != nil {
		return
	}
	now, err := s.backup.Identify()
	if err == nil && now != v.Store.Superblock.ID {
		err = errors.New("it was made anew during the read")
	}
	if err == nil {
		return
	}
	for i := range results {
		results[i] = fetched{err: fmt.Errorf("%w: %s", ErrNotInBackup, err.Error())}
	}
}
