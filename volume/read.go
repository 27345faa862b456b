package volume

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
)

// ReadAt fills data, or as much of it as the file has, and returns how much. If any block of the range is damaged
// it fails whole.
func (f *File) ReadAt(data []byte, offset int64) (length int, err error) {
	if offset < 0 {
		return 0, errInvalid
	}
	f.readAhead.observe(f, offset, int64(len(data)))
	err = f.volume.retryIfMoved(func() error {
		var stored []wanted
		if length, stored, err = f.readBuffered(data, offset); err != nil {
			return err
		}
		return f.volume.readStored(stored)
	})
	if err != nil {
		return 0, fmt.Errorf("reading inode %d at byte %d: %w", f.node.ino, offset, f.node.records.explainLoss(err))
	}
	return length, nil
}

// retryIfMoved looks again when the cleaner has removed a segment between a look in the index and the read.
func (v *Volume) retryIfMoved(read func() error) error {
	for {
		removals := v.upkeep.removals.Load()
		if err := read(); !errors.Is(err, fs.ErrNotExist) || v.upkeep.removals.Load() == removals {
			return err
		}
	}
}

// wanted asks for a stored block's bytes from skip on. Those that it has fill `to`.
type wanted struct {
	stored index.Block
	skip   int
	to     []byte
}

// readBuffered fills in holes and buffered blocks, and returns what must come from stored ones.
func (f *File) readBuffered(data []byte, offset int64) (length int, stored []wanted, err error) {
	v, n := f.volume, f.node
	n.mu.RLock()
	defer n.mu.RUnlock()
	data = data[:min(int64(len(data)), max(n.inode.Size-offset, 0))]
	if len(data) == 0 {
		return 0, nil, nil
	}
	filled := 0
	err = v.visit(n, span{offset / v.blockSize, blocksIn(offset+int64(len(data)), v.blockSize)}, func(c content) error {
		start := int(c.number*v.blockSize - offset)
		from, to := max(start, 0), min(start+c.size(), len(data))
		if from >= to {
			return nil
		}
		clear(data[filled:from])
		if filled = to; c.data != nil {
			copy(data[from:to], c.data[from-start:])
		} else {
			stored = append(stored, wanted{c.stored, from - start, data[from:to]})
		}
		return nil
	})
	clear(data[filled:])
	return len(data), stored, err
}

func placeOf(b index.Block) blockstore.Place {
	return blockstore.Place{Segment: b.Segment, Offset: b.Offset}
}

func (v *Volume) readStored(wants []wanted) error {
	entries := make([]*entry, len(wants))
	var missing []load
	for i, want := range wants {
		e, isNew := v.acquire(want.stored)
		if e == nil {
			e, isNew = newEntry(make([]byte, want.stored.PlainSize)), true
		}
		if entries[i] = e; isNew {
			missing = append(missing, load{want.stored, e})
		}
	}
	v.load(missing)

	var err error
	for i, e := range entries {
		<-e.ready
		want := wants[i]
		if err = cmp.Or(err, e.err); err == nil {
			copy(want.to, e.data[want.skip:])
		}
		if e.place != (blockstore.Place{}) {
			v.cache.release(e, want.skip+len(want.to) == len(e.data) && len(want.to) > len(e.data)/4)
		}
	}
	return err
}

func (v *Volume) acquire(b index.Block) (*entry, bool) {
	if int64(b.PlainSize) > v.blockSize {
		return nil, false
	}
	return v.cache.acquire(placeOf(b), int(b.PlainSize))
}

// load is a stored block, and the entry that it is to fill.
type load struct {
	stored index.Block
	entry  *entry
}

var payloadBuffers = sync.Pool{New: func() any { return new([]byte) }}

// load reads and decodes blocks as one batch, and makes their entries ready.
func (v *Volume) load(loads []load) {
	if len(loads) == 0 {
		return
	}
	stored := make([]index.Block, len(loads))
	for i := range loads {
		stored[i] = loads[i].stored
	}
	buffer, _ := payloadBuffers.Get().(*[]byte)
	defer payloadBuffers.Put(buffer)
	payloads, errs := v.readPayloads(stored, buffer)

	jobs := make([]codec.Block, 0, len(loads))
	for i, b := range stored {
		if errs[i] == nil {
			jobs = append(jobs, codec.Block{
				Codec: b.Codec, Filter: b.Filter, Stored: payloads[i], StoredSum: b.StoredSum,
				Plain: loads[i].entry.data, PlainSum: b.PlainSum,
			})
		}
	}
	err := v.options.Engine.Decompress(jobs)
	for i, l := range loads {
		if errs[i] == nil {
			errs[i], jobs = cmp.Or(err, jobs[0].Err), jobs[1:]
		}
		if errs[i] != nil {
			l.entry.err = fmt.Errorf("block at byte %d of segment %x: %w", l.stored.Offset, l.stored.Segment, errs[i])
		}
		close(l.entry.ready)
	}
}

// readPayloads reads blocks as they are stored into the buffer, which it grows. Neighbours are read together.
func (v *Volume) readPayloads(blocks []index.Block, buffer *[]byte) (payloads [][]byte, errs []error) {
	size := 0
	for _, b := range blocks {
		size += int(b.StoredSize)
	}
	*buffer = slices.Grow((*buffer)[:0], size)[:size]
	payloads, errs = make([][]byte, len(blocks)), make([]error, len(blocks))
	for first, at := 0, 0; first < len(blocks); {
		end, runStart, next := first, at, placeOf(blocks[first])
		for ; end < len(blocks) && placeOf(blocks[end]) == next; end++ {
			payloads[end] = (*buffer)[at:][:blocks[end].StoredSize]
			at, next.Offset = at+len(payloads[end]), next.Offset+int64(len(payloads[end]))
		}
		if v.segments.Read((*buffer)[runStart:at], placeOf(blocks[first])) != nil {
			// One bad sector must not take its neighbours with it.
			for i := first; i < end; i++ {
				errs[i] = v.segments.Read(payloads[i], placeOf(blocks[i]))
			}
		}
		first = end
	}
	return payloads, errs
}
