package bucket

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/blockstore"
)

const (
	// IndexFile is in a bucket's Local folder.
	IndexFile = "index.db"
	// voucherFile names the newest commit that the index may have, and who wrote it. The index is used again only while the
	// bucket has that very object, and so the same history: a repair, or a return to older objects, gives it another.
	voucherFile = "index.commit"

	passingCacheSize = 256 << 20
)

// localState is what this machine keeps of a store. All of it can be thrown away.
type localState struct {
	client *client
	dir    *os.File // locked
	cache  *cache
}

func makeCacheDir(path string) error {
	err := os.MkdirAll(path, 0o700)
	if err == nil {
		err = unix.Access(path, unix.W_OK)
	}
	if err != nil {
		return fmt.Errorf("the cache cannot be kept in %s: %w; name another folder with cache_dir= or XDG_CACHE_HOME", path, err)
	}
	return nil
}

// openLocalState takes the first of the store's folders that no other process has.
func openLocalState(c *client, id blockstore.ID, options Options) (s *localState, err error) {
	s = &localState{client: c}
	for n := 0; s.dir == nil; n++ {
		path := filepath.Join(options.CacheDir, fmt.Sprintf("%.40s-%x", c.Bucket, id), strconv.Itoa(n))
		if err := makeCacheDir(path); err != nil {
			return nil, err
		}
		if s.dir, err = lockOwnFolder(path); err != nil {
			return nil, err
		}
	}
	if err = s.checkIndex(); err == nil {
		err = s.openCache(options.CacheSize)
	}
	if err != nil {
		return nil, errors.Join(err, s.dir.Close())
	}
	return s, nil
}

// lockOwnFolder returns nil if another process has it.
func lockOwnFolder(path string) (*os.File, error) {
	for _, folder := range []string{filepath.Dir(path), path} {
		var stat unix.Stat_t
		if err := unix.Lstat(folder, &stat); err != nil || int(stat.Uid) != os.Geteuid() || stat.Mode&unix.S_IFMT != unix.S_IFDIR {
			return nil, fmt.Errorf("%s is not a folder of this user; name another with cache_dir=", folder)
		}
	}
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		return nil, dir.Close()
	} else if err != nil {
		return nil, errors.Join(fmt.Errorf("cannot lock %s: %w; name a local folder with cache_dir=", path, err), dir.Close())
	}
	return dir, nil
}

func (s *localState) path(name string) string { return filepath.Join(s.dir.Name(), name) }

func (s *localState) voucherFor(commit uint64) (string, error) {
	o, err := s.client.head(blockstore.Name{Kind: blockstore.Journal, Number: commit}.String())
	return fmt.Sprintln(commit, o.etag, o.writer), err
}

func (s *localState) checkIndex() error {
	doomed := []string{voucherFile, IndexFile}
	kept, _ := os.ReadFile(s.path(voucherFile)) // without it the index goes
	var commit uint64
	if _, err := fmt.Sscan(string(kept), &commit); err == nil {
		if now, err := s.voucherFor(commit); err == nil && now == string(kept) {
			doomed = doomed[:1]
		}
	}
	for _, name := range doomed {
		if err := os.Remove(s.path(name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return s.dir.Sync()
}

func (s *localState) openCache(size int64) (err error) {
	open := func(name string) (*os.File, error) {
		if size == 0 {
			return unnamedFile(s.dir.Name())
		}
		return os.OpenFile(s.path(name), os.O_RDWR|os.O_CREATE, 0o600)
	}
	data, dataErr := open("cache")
	labels, err := open("cache.labels")
	if err = errors.Join(dataErr, err); err == nil {
		s.cache, err = openCache(data, labels, cmp.Or(size, passingCacheSize))
	}
	if err != nil {
		// Either may be nil.
		_, _ = data.Close(), labels.Close()
	}
	return err
}

func (s *localState) close(newestCommit uint64) error {
	if voucher, err := s.voucherFor(newestCommit); err == nil {
		_ = os.WriteFile(s.path(voucherFile), []byte(voucher), 0o600) // without it the index is built anew
	}
	return errors.Join(s.cache.close(), s.dir.Close())
}
