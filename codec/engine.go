package codec

import "fmt"

// Block is one unit of a batch, in its plain and its stored form.
type Block struct {
	Plain    []byte
	PlainSum uint32 // Checksum(Plain)

	Codec     Codec
	Filter    Filter
	Stored    []byte
	StoredSum uint32 // Checksum(Stored)

	// Unchecked lets Decompress leave PlainSum to the caller, and stays set if it has. Bytes that come from a device
	// are in no core's cache, so they are best summed just before they are used.
	Unchecked bool
	// Err is Decompress's verdict on this block.
	Err error
}

// Engine compresses and decompresses batches. It is safe for concurrent use, and an empty batch is allowed.
type Engine interface {
	// Compress reads each block's Plain and PlainSum, and sets its Codec, Filter, Stored and StoredSum. It writes into
	// Stored's capacity if that is enough. A block that does not shrink gets Codec None and Stored = Plain.
	Compress(blocks []Block, setting Setting) error

	// Decompress fills each block's Plain, which has the right length already, and checks both checksums.
	// Damage is reported in the block's Err; the returned error means that the engine itself failed.
	//
	// If a device that has failed may yet write to a block's Plain, the block gets new memory there. The caller must
	// then never use the old again.
	Decompress(blocks []Block) error
}

// CheckSizes refuses a batch with a block that is larger than engines take.
func CheckSizes(blocks []Block) error {
	for i := range blocks {
		if size := len(blocks[i].Plain); size > MaxBlockSize {
			return fmt.Errorf("block %d has %d bytes; split it into blocks of at most %d", i, size, MaxBlockSize)
		}
	}
	return nil
}

// KeepPlain makes the block's plain bytes its stored form.
func (b *Block) KeepPlain() {
	b.Codec, b.Filter, b.Stored, b.StoredSum = None, NoFilter, b.Plain, b.PlainSum
}

// Room returns the empty slice to which an engine appends the stored form. That is Stored's memory, unless KeepPlain
// has made it the plain bytes themselves.
func (b *Block) Room() []byte {
	if cap(b.Stored) > 0 && len(b.Plain) > 0 && &b.Stored[:1][0] == &b.Plain[0] {
		return nil
	}
	return b.Stored[:0]
}
