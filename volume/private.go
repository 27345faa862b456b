package volume

import (
	"github.com/gpufs/gpufs/internal/crypt"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/store"
)

// These types carry the methods that are not part of the public API. Package private documents them, and says how to add one.
type (
	privateVolume struct{ *Volume }
	privateFile   struct{ *File }
	privateMemory struct{ *Memory }
)

func (v *Volume) private() privateVolume { return privateVolume{v} }
func (f *File) private() privateFile     { return privateFile{f} }
func (m *Memory) private() privateMemory { return privateMemory{m} }

func init() {
	private.SetKeys = func(s private.DescribedStore, keys *crypt.Keyring) { s.(*Store).keys = keys }
	private.SetBackup = func(s private.DescribedStore, backup *private.Backup) { s.(*Store).backup = backup }
	private.StoreOf = func(s private.DescribedStore) *store.Store { return s.(*Store).internal() }
	private.VolumeOf = func(v interface{ Freeze() error }) private.Volume { return v.(*Volume).private() }
	private.FileOf = func(f interface{ NextHole(int64) (int64, error) }) private.File { return f.(*File).private() }
	private.MemoryOf = func(m interface{ BlockBuffers() []byte }) private.Memory { return m.(*Memory).private() }
}
