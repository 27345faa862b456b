package blockstore

import (
	"bytes"
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/sys/zstdpart"
)

func TestSuperblockSurvivesTheLossOfOneCopy(t *testing.T) {
	want, err := NewSuperblock(8 << 10)
	require.NoError(t, err)
	for _, at := range []int{0, 8, 12, 30, superblockCopySize - 1, superblockCopySize + 8} {
		raw := want.Encode()
		raw[at] ^= 2
		got, err := decodeSuperblock(raw)
		require.NoError(t, err)
		require.Equal(t, want, got)

		raw[(at+superblockCopySize)%len(raw)] ^= 2
		_, err = decodeSuperblock(raw)
		require.ErrorIs(t, err, ErrDamaged)
	}
}

func TestUnknownFeaturesAreRefusedByName(t *testing.T) {
	requireRefused := func(err error, words string) {
		t.Helper()
		require.ErrorIs(t, err, features.ErrUnknown)
		require.NotErrorIs(t, err, ErrDamaged)
		require.ErrorContains(t, err, words)
		require.ErrorContains(t, err, "install a newer gpufs")
	}
	_, err := decodeSuperblock(superblockHeader{Magic: superblockMagic, Version: 1, BlockSize: 4096, FeatureBits: 1 << 50}.encode(features.Set{}))
	requireRefused(err, "the feature number 50")

	storeWith := func(f features.Feature) string {
		folder, err := CreateFolder(t.TempDir(), MinBlockSize)
		require.NoError(t, err)
		require.Equal(t, features.All(), features.Set(folder.Superblock.Features))
		require.NoError(t, folder.WriteFeatures(Features(features.All().Union(features.Of(f)))))
		require.NoError(t, folder.Close())
		return folder.Path
	}
	_, err = OpenFolder(storeWith(features.Feature{Bit: 40, Class: features.Incompatible, Name: "holograms"}), false)
	requireRefused(err, "the feature holograms")

	readable := storeWith(features.Feature{Bit: 41, Class: features.ReadCompatible, Name: "colours"})
	_, err = OpenFolder(readable, true)
	requireRefused(err, "the feature colours")
	reader, err := OpenFolder(readable, false)
	require.NoError(t, err)
	require.True(t, reader.SuperblockIsWhole())
	require.NoError(t, reader.Close())
}

func TestTheLongestListOfFeaturesFitsTheSuperblock(t *testing.T) {
	want := Superblock{BlockSize: MinBlockSize}
	for bit := range uint8(64) {
		longest := features.Feature{Bit: bit, Class: features.ReadCompatible, Name: strings.Repeat("n", 32)}
		want.Features = Features(features.Set(want.Features).Union(features.Of(longest)))
	}
	got, whole, err := DecodeSuperblock(want.Encode())
	require.NoError(t, err)
	require.True(t, whole)
	require.Equal(t, want, got)
}

func TestAnUnknownLogFlagIsNotATornWrite(t *testing.T) {
	folder, err := CreateFolder(t.TempDir(), MinBlockSize)
	require.NoError(t, err)
	id := folder.Superblock.ID
	raw := record{commit: 1, last: true, payload: []byte("part")}.encode(id)
	raw[20] |= 8
	binary.LittleEndian.PutUint32(raw[28:], headerSum(id, raw))
	file, err := folder.Create(Name{Journal, 1})
	require.NoError(t, err)
	require.NoError(t, errors.Join(file.WriteAt([][]byte{raw}, 0), file.Close()))

	log, err := OpenLog(folder, NewSpace(folder, 0), id)
	require.NoError(t, err)
	_, err = log.Replay(0, func(uint64, [][]byte) error { return errors.New("the commit was applied") })
	require.ErrorIs(t, err, features.ErrUnknown)
	require.ErrorContains(t, err, "the log flags 0x8 in journal/0000000000000001")
	require.NoError(t, folder.Close())
}

func TestOneWriterOrManyReaders(t *testing.T) {
	path := filepath.Join(t.TempDir(), "store")
	writer, err := CreateFolder(path, MinBlockSize)
	require.NoError(t, err)
	info, err := os.Stat(path)
	require.NoError(t, err)
	require.EqualValues(t, 0o700, info.Mode().Perm())
	_, err = OpenFolder(path, false)
	require.ErrorIs(t, err, ErrInUse)
	require.NoError(t, writer.Close())

	for range 2 {
		reader, err := OpenFolder(path, false)
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, reader.Close()) })
	}
	_, err = OpenFolder(path, true)
	require.ErrorIs(t, err, ErrInUse)
}

func TestWriteOfMorePiecesThanOneCallTakes(t *testing.T) {
	folder, err := CreateFolder(t.TempDir(), MinBlockSize)
	require.NoError(t, err)
	file, err := folder.Create(Name{Segment, 1})
	require.NoError(t, err)
	var pieces [][]byte
	for i := range 3*maxPiecesPerCall + 1 {
		pieces = append(pieces, bytes.Repeat([]byte{byte(i)}, i%7))
	}
	require.NoError(t, file.WriteAt(pieces, 0))
	got, err := os.ReadFile(filepath.Join(folder.Path, Name{Segment, 1}.String()))
	require.NoError(t, err)
	require.Equal(t, slices.Concat(pieces...), got)
	require.NoError(t, errors.Join(file.Close(), folder.Close()))
}

func FuzzSuperblock(f *testing.F) {
	f.Add(Superblock{BlockSize: MinBlockSize, Features: Features(features.All())}.Encode()[:80])
	f.Fuzz(func(t *testing.T, raw []byte) {
		// With a right checksum, so that the fields are reached.
		for _, file := range [][]byte{raw, binary.LittleEndian.AppendUint32(slices.Clip(raw), codec.Checksum(raw))} {
			if s, err := decodeSuperblock(file); err == nil {
				require.NoError(t, CheckBlockSize(s.BlockSize))
			}
		}
	})
}

func FuzzLogRecords(f *testing.F) {
	var id ID
	f.Add(record{commit: 1, last: true, payload: []byte("short")}.encode(id))
	f.Add(record{commit: 1, payload: make([]byte, zstdpart.MinSize)}.encode(id))
	f.Fuzz(func(t *testing.T, raw []byte) {
		if raw = slices.Clone(raw); len(raw) >= recordHeaderSize {
			// With right checksums, so that the lengths and the decompressor are reached.
			binary.LittleEndian.PutUint32(raw[24:], codec.Checksum(raw[recordHeaderSize:]))
			binary.LittleEndian.PutUint32(raw[28:], headerSum(id, raw))
		}
		reader := recordReader{id: id, file: bytes.NewReader(raw)}
		err := reader.parts(1, func(payload []byte) error {
			require.LessOrEqual(t, len(payload), MaxPart)
			return nil
		})
		if err != nil && !errors.Is(err, features.ErrUnknown) {
			require.ErrorIs(t, err, ErrDamaged)
		}
		_, err = reader.newestCommitAhead()
		require.NoError(t, err)
	})
}
