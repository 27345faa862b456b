package kept

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"
	"unsafe"
)

// After a crash, the kernel sends every unanswered request again. A request that has already taken effect must then only be
// answered. The redo log cannot tell, since it forgets a change at its commit, so such a request has a receipt from its change
// until its reply.
//
// A receipt and its change's record cannot be stored in one step. So the receipt is first a draft, and is confirmed once the
// record is in the log. Recovery confirms a draft if it finds that record, and otherwise drops it.

const (
	// receiptCount is far more than the number of requests that a daemon serves at once.
	receiptCount  = 8192
	receiptsBytes = receiptCount * int(unsafe.Sizeof(receipt{}))
)

// receipt keeps its layout in all versions, since a request that was sent again may still be waiting in the kernel at a restart.
type receipt struct {
	// request is zero in a free receipt, and has confirmedBit set in one that is no longer a draft.
	request atomic.Uint64
	ino     atomic.Uint64
	crashes atomic.Uint64 // how many it has outlived
	_       [40]byte      // gives each receipt its own cache line
}

const confirmedBit = 1 << 63

// Request identifies a request to the volume, for as long as it is being served. One goroutine at a time may use it.
type Request struct {
	// ID is below 1<<63, and is never used twice on one connection. A request whose ID is zero gets no receipt.
	ID      uint64
	receipt *receipt
}

// RequestKey is the key under which a context has its *Request.
type RequestKey struct{}

// RequestOf returns a context's request, or nil if it has none that needs a receipt.
func RequestOf(ctx context.Context) *Request {
	if r, _ := ctx.Value(RequestKey{}).(*Request); r != nil && r.ID != 0 {
		return r
	}
	return nil
}

// Answered drops the request's receipt, if it has one. Call it after the kernel has got the reply. The Request can then be
// given another ID.
func (r *Request) Answered() {
	if r.receipt != nil {
		r.receipt.crashes.Store(0)
		r.receipt.request.Store(0)
		r.receipt = nil
	}
}

func (m *Memory) allReceipts() []receipt {
	return unsafe.Slice((*receipt)(unsafe.Pointer(unsafe.SliceData(m.receipts))), receiptCount)
}

// Applied reports whether a request that was sent again took effect before the crash. If so, it returns the inode that the
// request created, linked or changed, and the request takes over its receipt. Call it only after the volume is open.
func (m *Memory) Applied(r *Request) (ino uint64, applied bool) {
	if m == nil {
		return 0, false
	}
	all := m.allReceipts()
	for i := range all {
		if all[i].request.Load() == r.ID|confirmedBit {
			r.receipt = &all[i]
			return all[i].ino.Load(), true
		}
	}
	return 0, false
}

// DraftReceipt comes before the record of the change that completes a request. It reports false if no receipt is free.
func (m *Memory) DraftReceipt(r *Request, ino uint64) bool {
	all := m.allReceipts()
	// The kernel's ids go up in steps of two. The search starts among the first few receipts, which then stay in the CPU's cache.
	const usualCount = 128
	for i := uint64(0); i < receiptCount && r.receipt == nil; i++ {
		if candidate := &all[(r.ID/2%usualCount+i)%receiptCount]; candidate.request.CompareAndSwap(0, r.ID) {
			r.receipt = candidate
		}
	}
	if r.receipt != nil {
		r.receipt.ino.Store(ino)
	}
	return r.receipt != nil
}

// ConfirmReceipt follows that record.
func (r *Request) ConfirmReceipt() {
	if r.receipt != nil {
		r.receipt.request.Store(r.ID | confirmedBit)
	}
}

// RecoverReceipts follows a crash. It confirms the drafts whose requests are in the log, and drops the others.
//
// A daemon that dies just after a reply leaves a receipt that nobody will ask for. So if half of all receipts are in use, it
// drops those that have outlived the most crashes.
func (m *Memory) RecoverReceipts(isLogged func(id uint64) bool) {
	all := m.allReceipts()
	var inUse []*Request
	for i := range all {
		r := &Request{ID: all[i].request.Load(), receipt: &all[i]}
		switch {
		case r.ID == 0:
		case r.ID&confirmedBit != 0 || isLogged(r.ID):
			r.ConfirmReceipt()
			r.receipt.crashes.Add(1)
			inUse = append(inUse, r)
		default:
			r.Answered()
		}
	}
	slices.SortFunc(inUse, func(a, b *Request) int { return cmp.Compare(a.receipt.crashes.Load(), b.receipt.crashes.Load()) })
	for _, r := range inUse[min(len(inUse), receiptCount/2):] {
		r.Answered()
	}
}

// DropReceipts is for a volume whose uncommitted changes are lost, and for a new connection, whose ids start again.
func (m *Memory) DropReceipts() error { return m.Clear(receipts, 0) }
