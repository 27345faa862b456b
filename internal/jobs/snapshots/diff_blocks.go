package snapshots

import (
	"bytes"
	"errors"
	"hash/crc32"
	"slices"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
)

// blockPair has the blocks at one place of a file in the two trees. Zero stands for a hole.
type blockPair [2]index.BlockID

// comparePages cannot go by the ids of the blocks, since dedup gives the same bytes another id. Nor do equal checksums prove
// anything: all records of one length that end in their own CRC-32C have the same checksum, as ext4's superblocks do. So it reads
// such blocks, unless the change time shows that no program has touched the file.
func (r *recordComparison) comparePages(ino index.Ino, old, current *index.MapPage) error {
	var alike []blockPair
	for slot := range old {
		if old[slot] == current[slot] {
			continue
		}
		a, errA := r.blockOrHole(old[slot])
		b, errB := r.blockOrHole(current[slot])
		if err := errors.Join(errA, errB); err != nil {
			return err
		}
		if size := max(a.PlainSize, b.PlainSize); paddedSum(a, size) != paddedSum(b, size) {
			r.note(ino, true, Contents)
			return r.ctx.Err()
		}
		alike = append(alike, blockPair{old[slot], current[slot]})
	}
	was, _, oldErr := r.old.inode(ino)
	is, _, newErr := r.new.inode(ino)
	if err := errors.Join(oldErr, newErr); err != nil || was.Ctime.Equal(is.Ctime) {
		return err
	}
	const pairsPerRead = 8
	for pairs := range slices.Chunk(alike, pairsPerRead) {
		equal, err := r.haveEqualBytes(pairs)
		if err := errors.Join(err, r.ctx.Err()); err != nil {
			return err
		}
		if !equal {
			r.note(ino, true, Contents)
			break
		}
	}
	return nil
}

// haveEqualBytes reports whether the blocks of each pair read alike. One that is damaged, or has been freed since the comparison
// began, differs.
func (r *recordComparison) haveEqualBytes(pairs []blockPair) (bool, error) {
	var stored []index.BlockID
	for _, pair := range pairs {
		stored = append(stored, pair[:]...)
	}
	stored = slices.DeleteFunc(stored, func(id index.BlockID) bool { return id == 0 })
	if size := len(stored) * r.decoder.Txn.Store.Superblock.BlockSize; len(r.buffer) < size {
		r.buffer = make([]byte, size)
	}
	decoded, err := r.decoder.Decode(stored, r.buffer)
	if err != nil {
		return false, err
	}
	plain := map[index.BlockID][]byte{}
	for i, id := range stored {
		if decoded[i] == nil {
			return false, nil
		}
		plain[id] = bytes.TrimRight(decoded[i], "\x00")
	}
	return !slices.ContainsFunc(pairs, func(p blockPair) bool { return !bytes.Equal(plain[p[0]], plain[p[1]]) }), nil
}

func (r *recordComparison) blockOrHole(id index.BlockID) (index.Block, error) {
	if id == 0 {
		return index.Block{}, nil
	}
	return r.blocks.Get(id)
}

var zeros [codec.MaxBlockSize]byte

// paddedSum returns the checksum of the first bytes that a block reads as. Past its own end, those are zeros.
func paddedSum(b index.Block, size uint32) uint32 {
	return crc32.Update(b.PlainSum, crc32.MakeTable(crc32.Castagnoli), zeros[:size-b.PlainSize])
}
