package blocks

import (
	"slices"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/features"
)

// Plain is a block to be compressed.
type Plain struct {
	Bytes    []byte
	Checksum uint32
	Setting  codec.Setting
	// Base is nil, or is as long as Bytes and has the base bytes that Bases describes. The block then becomes a delta if that is
	// smaller, and if the store and the setting allow it.
	Base  []byte
	Bases index.Bases
}

// UseFeatures says which format features new payloads may use. They must be durable.
func (s *Store) UseFeatures(set features.Set) {
	if old := s.features.Load(); old == nil || *old != set {
		s.features.Store(new(set))
	}
}

func (s *Store) has(f features.Feature) bool {
	set := s.features.Load()
	return set != nil && set.Has(f)
}

// Effective returns a setting as Compress applies it. Floats, and so deltas, come with Zstandard and the filter, in a store
// that has their feature.
func (s *Store) Effective(setting codec.Setting) codec.Setting {
	setting.Floats = setting.Codec == codec.Zstd && setting.Filter && s.has(features.Floats)
	return setting
}

// LacksGPU reports whether the engine is known to do all its work on the CPU at present.
func (s *Store) LacksGPU() bool {
	switch e := s.Engine.(type) {
	case codec.CPU:
		return true
	case interface{ LacksGPU() bool }:
		return e.LacksGPU()
	}
	return false
}

// Compress gives the engine one batch for each setting, and returns the payloads in the order of the blocks. They lie
// in the slab, which must be as large as all the blocks together. Each record has one reference, and no place yet.
// The record of a delta gets its Depth from package txn.
func (s *Store) Compress(plain []Plain, slab []byte) ([]Payload, error) {
	payloads := make([]Payload, len(plain))
	batch, positions := make([]codec.Block, 0, len(plain)), make([]int, 0, len(plain))
	var done []codec.Setting
	for _, first := range plain {
		if slices.Contains(done, first.Setting) {
			continue
		}
		done = append(done, first.Setting)
		setting := s.Effective(first.Setting)
		useBases := setting.Floats && s.has(features.Deltas)
		batch, positions = batch[:0], positions[:0]
		for i, p := range plain {
			if p.Setting == first.Setting {
				b := codec.Block{Plain: p.Bytes, PlainSum: p.Checksum, Stored: slab[:0:len(p.Bytes)]}
				if useBases && p.Bases != "" {
					b.Base = p.Base
				}
				batch = append(batch, b)
				positions = append(positions, i)
				slab = slab[len(p.Bytes):]
			}
		}
		if err := s.Engine.Compress(batch, setting); err != nil {
			return nil, err
		}
		for i, b := range batch {
			payloads[positions[i]] = Payload{Bytes: b.Stored, Block: index.Block{
				Codec: b.Codec, Filter: b.Filter, Recipe: index.RecipeOf(setting), References: 1,
				StoredSize: uint32(len(b.Stored)), StoredSum: b.StoredSum,
				PlainSize: uint32(len(b.Plain)), PlainSum: b.PlainSum,
			}}
			if b.Codec == codec.Delta {
				payloads[positions[i]].Bases = plain[positions[i]].Bases
			}
		}
	}
	return payloads, nil
}

// Append writes payloads to segments, enters each place and seal in the payload's record, and returns the places. Their
// segments are pinned until the caller passes the places to Unpin. After an error nothing is pinned.
//
// The payloads are durable after the next Sync, which every commit makes.
func (s *Store) Append(payloads []Payload, priority blockstore.Priority) (places []blockstore.Place, err error) {
	if s.backing.Keys != nil {
		places, err = s.appendSealed(payloads, priority)
	} else {
		places, err = s.appendPlain(payloads, priority)
	}
	for i, place := range places {
		payloads[i].Segment, payloads[i].Offset = place.Segment, place.Offset
		s.flushes.unflushedBytes.Add(int64(len(payloads[i].Bytes)))
	}
	return places, err
}

func (s *Store) appendPlain(payloads []Payload, priority blockstore.Priority) ([]blockstore.Place, error) {
	pieces := make([][]byte, len(payloads))
	for i := range payloads {
		pieces[i] = payloads[i].Bytes
	}
	places, err := s.segments.Append(pieces, priority)
	for i := range places {
		// The record may come from an encrypted store.
		payloads[i].Seal = index.Seal{}
	}
	return places, err
}

// Unpin says that appended payloads are now either named by a commit, or never will be.
func (s *Store) Unpin(places []blockstore.Place) { s.segments.Settle(places) }
