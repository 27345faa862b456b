package codec

import (
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/pierrec/lz4/v4"
)

// CPU is the Engine that needs no GPU. It spreads a batch over all cores. The zero value is ready for use.
type CPU struct{}

// Compress implements Engine.
func (CPU) Compress(blocks []Block, setting Setting) error {
	if err := setting.Check(); err != nil {
		return err
	}
	if err := CheckSizes(blocks); err != nil {
		return err
	}
	onAllCores(blocks, func(b *Block) { compress(b, setting) })
	return nil
}

// Decompress implements Engine.
func (CPU) Decompress(blocks []Block) error {
	if err := CheckSizes(blocks); err != nil {
		return err
	}
	onAllCores(blocks, func(b *Block) { b.Err = decompress(b) })
	return nil
}

func compress(b *Block, setting Setting) {
	if setting.Codec == None || len(b.Plain) == 0 {
		b.KeepPlain()
		return
	}
	room := slices.Grow(b.Stored[:0], len(b.Plain))[:len(b.Plain)-1]
	size := compressLZ4(b.Plain, room, setting.Level)
	if size == 0 {
		b.KeepPlain()
		return
	}
	b.Codec, b.Stored = setting.Codec, room[:size]
	b.StoredSum = Checksum(b.Stored)
}

// compressLZ4 returns zero if the result does not fit, which is the library's only failure.
func compressLZ4(plain, room []byte, level int) int {
	var size int
	var err error
	if level <= DefaultLevel {
		size, err = lz4.CompressBlock(plain, room, nil)
	} else {
		size, err = lz4.CompressBlockHC(plain, room, 1<<(level-DefaultLevel), nil, nil)
	}
	if err != nil {
		return 0
	}
	return size
}

func decompress(b *Block) error {
	if Checksum(b.Stored) != b.StoredSum {
		return fmt.Errorf("%w: its stored bytes fail their checksum", ErrDamaged)
	}
	size := len(b.Stored)
	var err error
	switch b.Codec {
	case None:
		copy(b.Plain, b.Stored)
	case LZ4:
		size, err = lz4.UncompressBlock(b.Stored, b.Plain)
	default:
		return fmt.Errorf("%w: unknown %v", ErrDamaged, b.Codec)
	}
	if err != nil || size != len(b.Plain) {
		return fmt.Errorf("%w: it does not decode as %v to %d bytes", ErrDamaged, b.Codec, len(b.Plain))
	}
	plainSum := b.StoredSum
	if b.Codec != None {
		plainSum = Checksum(b.Plain)
	}
	if plainSum != b.PlainSum {
		return fmt.Errorf("%w: its plain bytes fail their checksum", ErrDamaged)
	}
	return nil
}

func onAllCores(blocks []Block, work func(*Block)) {
	// Waking another core costs about as much as decoding one block.
	const blocksPerCore = 2
	var next atomic.Int64
	drain := func() {
		for i := next.Add(1) - 1; i < int64(len(blocks)); i = next.Add(1) - 1 {
			work(&blocks[i])
		}
	}
	var helpers sync.WaitGroup
	for range min(runtime.GOMAXPROCS(0), len(blocks)/blocksPerCore) - 1 {
		helpers.Go(drain)
	}
	drain()
	helpers.Wait()
}
