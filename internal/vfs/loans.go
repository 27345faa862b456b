package vfs

import (
	"context"
	"runtime"

	"github.com/gpufs/gpufs/internal/blocks"
)

// bufferLoans limits the write buffers that hold private copies of clients' payloads. They take at most half of the buffers,
// so that ordinary writes go on beside them.
type bufferLoans struct {
	// turns has an element for each loan that is made or being made. Borrowers get their turns in order of arrival.
	turns chan struct{}
	// maxBuffers is the size of the largest loan.
	maxBuffers int
	// open counts the loans that have all their buffers, and so will free them unaided. writeback.mu guards it.
	open int
}

func newBufferLoans(memory *blocks.Memory, blockSize int, remote bool) bufferLoans {
	const minTurns, minLocalTurns = 2, 8
	// A payload takes a whole buffer, however small it is, so a loan is about twice as large as a run.
	const usualLoanBytes = 8 << 20
	lendable := len(memory.WriteBuffers) / 2
	loanBytes := min(usualLoanBytes, lendable/minTurns)
	// A local append keeps a core busy. More of them would be no faster, and would enlarge the reserve with their claims.
	turns := min(lendable/loanBytes, max(runtime.GOMAXPROCS(0), minLocalTurns))
	if remote {
		loanBytes = max(loanBytes, memory.BatchBytes)
		turns = lendable / loanBytes
	}
	return bufferLoans{turns: make(chan struct{}, turns), maxBuffers: loanBytes / blockSize}
}

func (l *bufferLoans) awaitTurn(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	select {
	case l.turns <- struct{}{}:
		return nil
	default:
	}
	select {
	case l.turns <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// lendBuffers claims some bytes of disk space, waits for a number of empty buffers, and calls use. It then frees both.
func (w *writeback) lendBuffers(ctx context.Context, count int, bytes int64, claim func(context.Context, int64) error,
	use func(buffers [][]byte) error,
) error {
	if err := w.loans.awaitTurn(ctx); err != nil {
		return err
	}
	defer func() { <-w.loans.turns }()
	if err := claim(ctx, bytes); err != nil {
		return err
	}
	defer w.txn.Claims.ReleasePayloads(bytes)
	buffers, err := w.gatherBuffers(ctx, count)
	if err != nil {
		return err
	}
	w.mu.Lock()
	w.loans.open++
	w.mu.Unlock()

	err = use(buffers)

	w.mu.Lock()
	defer w.mu.Unlock()
	w.loans.open--
	w.putBuffers(buffers)
	return err
}

// gatherBuffers takes buffers as they become free. Ordinary writers need fewer at a time, and would always come first if a loan
// waited for all of its buffers at once. Loans cannot block each other, since they all fit in half of the buffers.
func (w *writeback) gatherBuffers(ctx context.Context, count int) (buffers [][]byte, err error) {
	for len(buffers) < count {
		more, err := w.waitForBuffers(ctx, min(max(w.freeBuffers(), 1), count-len(buffers)))
		if err != nil {
			w.mu.Lock()
			w.putBuffers(buffers)
			w.mu.Unlock()
			return nil, err
		}
		buffers = append(buffers, more...)
	}
	return buffers, nil
}
