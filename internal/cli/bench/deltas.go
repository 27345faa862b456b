package bench

import (
	"cmp"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/relatives"
	"github.com/gpufs/gpufs/internal/sys/dirwalk"
	"github.com/gpufs/gpufs/internal/tensorfile"
)

// DeltaEstimate says what gpufs delta would do to the sampled files, under the default setting.
type DeltaEstimate struct {
	// TensorFiles is the number of files of tensors, and RelatedFiles the number of those that would get a base.
	TensorFiles, RelatedFiles int
	// Ratio is that of all the sampled files with deltas. Saving is in bytes, beyond what compression alone saves.
	Ratio  float64
	Saving int64
}

// largeFile is a file that is large enough to get a base or to be one.
type largeFile struct {
	path        string
	size, mtime int64
	owner       uint32
	// lineage is what the file would have after gpufs delta.
	lineage relatives.Lineage
}

// ReadAt opens the file each time, since the candidates for a base can be too many to keep open.
func (f *largeFile) ReadAt(data []byte, offset int64) (int, error) {
	file, err := dirwalk.Open(f.path)
	if err != nil {
		return 0, err
	}
	count, err := file.ReadAt(data, offset)
	return count, errors.Join(err, file.Close())
}

// LineageAt implements relatives.Source.
func (f *largeFile) LineageAt(int64) relatives.Lineage { return f.lineage }

// EstimateDeltasIn takes a small sample of a tree, and returns its EstimateDeltas.
func EstimateDeltasIn(path string) (DeltaEstimate, error) {
	sample, err := takeSample([]string{path}, make([]byte, 256*codec.MaxBlockSize))
	if err != nil {
		return DeltaEstimate{}, err
	}
	return sample.EstimateDeltas()
}

// EstimateDeltas plans each file's bases as gpufs delta would, and then compresses the sample's blocks with and without them.
func (s Sample) EstimateDeltas() (estimate DeltaEstimate, err error) {
	const catalogBytes = 64 << 20
	slices.SortStableFunc(s.large, func(a, b largeFile) int { return cmp.Compare(a.mtime, b.mtime) })
	sampled := map[string][]int{}
	for i, ref := range s.refs {
		sampled[ref.path] = append(sampled[ref.path], i)
	}
	files := fileOpener{files: slices.Clone(s.large)}
	catalog, bases := relatives.NewCatalog(catalogBytes, files.open), make([][]byte, len(s.Blocks))
	for id := range files.files {
		file := files.open(uint64(id))
		if len(file.Tensors) == 0 {
			continue
		}
		plan := catalog.Plan(file)
		files.pretend(file, plan)
		catalog.Add(file)
		estimate.TensorFiles++
		if len(plan.Matches) > 0 {
			estimate.RelatedFiles++
		}
		matches := plan.Matches.Joined()
		for _, i := range sampled[files.files[id].path] {
			bases[i] = baseBytes(matches, s.refs[i].number*codec.MaxBlockSize, len(s.Blocks[i]))
		}
	}
	if estimate.RelatedFiles == 0 {
		return estimate, nil
	}
	alone, err := s.storedSize(make([][]byte, len(s.Blocks)))
	if err != nil {
		return estimate, err
	}
	withBases, err := s.storedSize(bases)
	estimate.Ratio = float64(s.Bytes) / float64(max(withBases, 1))
	estimate.Saving = int64(float64(s.TotalBytes) * float64(max(alone-withBases, 0)) / float64(s.Bytes))
	return estimate, err
}

// storedSize compresses the sample. Each block has its base bytes, or nil.
func (s Sample) storedSize(bases [][]byte) (size int, err error) {
	blocks := make([]codec.Block, len(s.Blocks))
	for i, plain := range s.Blocks {
		blocks[i] = codec.Block{Plain: plain, PlainSum: codec.Checksum(plain), Base: bases[i]}
	}
	err = codec.CPU{}.Compress(blocks, asInNewStore(codec.Default()))
	for _, b := range blocks {
		size += len(b.Stored)
	}
	return size, err
}

// baseBytes returns nil for a block that has no base, or whose base cannot be read.
func baseBytes(matches relatives.Matches, offset int64, length int) (base []byte) {
	end := offset + int64(length)
	for _, m := range matches.Touching(offset, end) {
		if base == nil {
			base = make([]byte, length)
		}
		m = m.Within(offset, end)
		if _, err := m.Base.Source.ReadAt(base[m.Offset-offset:][:m.Length], m.BaseOffset); err != nil && !errors.Is(err, io.EOF) {
			return nil
		}
	}
	return base
}

// fileOpener lists the tensors of files, whose ids are their positions.
type fileOpener struct {
	files []largeFile
	// metadata is that of the folder of the latest .distcp file.
	folder   string
	metadata tensorfile.Metadata
}

// open gives a file no tensors if it cannot be read or is not understood.
func (o *fileOpener) open(id uint64) *relatives.File {
	f := &o.files[id]
	listing, _ := tensorfile.List(f, f.size)
	if listing.Format == tensorfile.Distcp {
		if folder := filepath.Dir(f.path); folder != o.folder {
			o.folder, o.metadata = folder, metadataIn(folder)
		}
		o.metadata.Name(filepath.Base(f.path), listing.Tensors)
	}
	return &relatives.File{ID: id, Owner: f.owner, Size: f.size, Source: f, Listing: listing}
}

// metadataIn returns the zero value if the folder has no metadata that can be read.
func metadataIn(folder string) (metadata tensorfile.Metadata) {
	file := &largeFile{path: filepath.Join(folder, tensorfile.MetadataName)}
	if info, err := os.Lstat(file.path); err == nil && info.Mode().IsRegular() {
		metadata, _ = tensorfile.ReadMetadata(file, info.Size())
	}
	return metadata
}

// pretend records what carrying out a plan would do to the lineage of the file and of its bases.
func (o *fileOpener) pretend(file *relatives.File, plan relatives.Plan) {
	lineage := &o.files[file.ID].lineage
	for _, m := range plan.Matches {
		if !slices.Contains(lineage.Bases, m.Base.ID) {
			base := &o.files[m.Base.ID].lineage
			base.Dependants++
			lineage.Depth, lineage.Bases = max(lineage.Depth, base.Depth+1), append(lineage.Bases, m.Base.ID)
		}
	}
}
