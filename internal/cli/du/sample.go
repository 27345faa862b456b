package du

import (
	"archive/tar"
	"bytes"
	"cmp"
	"math/rand/v2"
	"slices"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/sys/dirwalk"
)

const blocksPerSample = 96

// isWorthwhile reports whether a change of size saves at least 2%.
func isWorthwhile(before, after float64) bool { return after <= 0.98*before }

// sample is a priority sample of blocks: it keeps those with the highest stored size divided by a uniform random number. So
// a million tiny blocks do not crowd out a thousand large ones, and a set that is small enough is measured exactly.
type sample struct {
	blocks []sampledBlock // the highest priority first
	// threshold is the highest priority that was left out. A kept block stands for its own size or this, whichever is more.
	threshold float64
	total     int64 // the stored bytes that were offered
}

type sampledBlock struct {
	private.BlockDetail
	path     string
	cause    Cause
	priority float64
	// plain is set by read.
	plain []byte
}

func (s *sample) offer(b sampledBlock, random *rand.Rand, limit int) {
	s.total += int64(b.StoredSize)
	b.priority = float64(b.StoredSize) / (1 - random.Float64())
	if b.priority <= s.threshold {
		return
	}
	at, _ := slices.BinarySearchFunc(s.blocks, b, func(x, y sampledBlock) int { return cmp.Compare(y.priority, x.priority) })
	s.blocks = slices.Insert(s.blocks, at, b)
	if len(s.blocks) > limit {
		s.threshold, s.blocks = s.blocks[limit].priority, s.blocks[:limit]
	}
}

func (s sample) weight(b sampledBlock) float64 { return max(float64(b.StoredSize), s.threshold) }

// read returns the sample with its data. It leaves out the blocks that have changed since, or cannot be read.
func (s sample) read() sample {
	var kept []sampledBlock
	for _, b := range s.blocks {
		file, err := dirwalk.Open(b.path)
		if err != nil {
			continue
		}
		b.plain = make([]byte, b.PlainSize)
		if _, err := file.ReadAt(b.plain, b.Offset); err == nil && codec.Checksum(b.plain) == b.PlainSum {
			kept = append(kept, b)
		}
		_ = file.Close() // It was only read.
	}
	s.blocks = kept
	return s
}

func compressedSizes(plain [][]byte, setting codec.Setting) ([]int, error) {
	blocks := make([]codec.Block, len(plain))
	for i := range plain {
		blocks[i] = codec.Block{Plain: plain[i], PlainSum: codec.Checksum(plain[i])}
	}
	err := codec.CPU{}.Compress(blocks, setting)
	sizes := make([]int, len(blocks))
	for i := range blocks {
		sizes[i] = len(blocks[i].Stored)
	}
	return sizes, err
}

// trial predicts what another setting would do to a pile, by compressing its sample on the CPU.
//
// A GPU's results differ a little from the CPU's. So a block's new size is compared with what the CPU makes of it under its
// old setting, and not with its stored size. Otherwise that difference would pass for a saving.
type trial struct {
	pile     *pile
	sample   sample
	plain    [][]byte
	baseline []int
}

func newTrial(p *pile) (*trial, error) {
	t := &trial{pile: p, sample: p.sample.read()}
	for _, b := range t.sample.blocks {
		size := []int{int(b.StoredSize)}
		if setting, known := b.Recipe.Setting(); known {
			var err error
			if size, err = compressedSizes([][]byte{b.plain}, setting); err != nil {
				return nil, err
			}
		}
		t.plain, t.baseline = append(t.plain, b.plain), append(t.baseline, size[0])
	}
	return t, nil
}

// shortened returns a trial of fewer blocks, for a setting that is slow.
func (t *trial) shortened() *trial {
	const length = 16
	if len(t.plain) <= length {
		return t
	}
	s := sample{blocks: t.sample.blocks[:length], threshold: t.sample.blocks[length].priority, total: t.sample.total}
	return &trial{t.pile, s, t.plain[:length], t.baseline[:length]}
}

// forecast is what a setting would do to a pile.
type forecast struct {
	// saving is negative if the pile would grow.
	saving int64
	// shrinks says, for each block of the trial's sample, whether it would gain.
	shrinks []bool
}

func (t *trial) with(setting codec.Setting) (forecast, error) {
	sizes, err := compressedSizes(t.plain, setting)
	if err != nil || len(sizes) == 0 {
		return forecast{}, err
	}
	f := forecast{shrinks: make([]bool, len(sizes))}
	var all, saved float64
	for i, b := range t.sample.blocks {
		before, after := float64(t.baseline[i]), float64(sizes[i])
		f.shrinks[i] = isWorthwhile(before, after)
		all += t.sample.weight(b)
		saved += t.sample.weight(b) * (1 - after/before)
	}
	f.saving = int64(saved / all * float64(t.pile.total))
	return f, nil
}

// archiveSaving predicts what packing all the offered blocks' files into one tar file would save.
func (s sample) archiveSaving(setting codec.Setting) (int64, error) {
	s = s.read()
	slices.SortFunc(s.blocks, func(a, b sampledBlock) int { return cmp.Compare(a.path, b.path) })
	var archive bytes.Buffer
	var before, after float64
	writer := tar.NewWriter(&archive)
	for _, b := range s.blocks {
		before += float64(b.StoredSize)
		if err := writer.WriteHeader(&tar.Header{Name: b.path, Size: int64(len(b.plain)), Format: tar.FormatGNU}); err != nil {
			return 0, err
		}
		if _, err := writer.Write(b.plain); err != nil {
			return 0, err
		}
	}
	if err := writer.Close(); err != nil || before == 0 {
		return 0, err
	}
	sizes, err := compressedSizes(slices.Collect(slices.Chunk(archive.Bytes(), codec.MaxBlockSize)), setting)
	for _, size := range sizes {
		after += float64(size)
	}
	return int64((1 - after/before) * float64(s.total)), err
}
