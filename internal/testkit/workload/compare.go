package workload

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// The kernel's caches would hide what a daemon has lost, so the functions here ask the daemon.

// freshStat returns the attributes of name in the directory dir, or those of dir itself if name is empty.
func freshStat(dir int, name string) (stat unix.Statx_t, err error) {
	const flags = unix.AT_STATX_FORCE_SYNC | unix.AT_SYMLINK_NOFOLLOW | unix.AT_EMPTY_PATH
	return stat, unix.Statx(dir, name, flags, unix.STATX_BASIC_STATS, &stat)
}

// readUncached reads a whole file of the filesystem under test, past the page cache.
func readUncached(path string) ([]byte, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECT, 0)
	if err != nil {
		return nil, err
	}
	stat, err := freshStat(int(file.Fd()), "")
	content := bytes.NewBuffer(make([]byte, 0, stat.Size+bytes.MinRead))
	_, readErr := io.Copy(content, file)
	return content.Bytes(), errors.Join(err, readErr, file.Close())
}

// compareBytes says where got differs from want.
func compareBytes(got, want []byte) error {
	if bytes.Equal(got, want) {
		return nil
	}
	at := 0
	for at < min(len(got), len(want)) && got[at] == want[at] {
		at++
	}
	return fmt.Errorf("got %d bytes and want %d; from byte %d on, got %.16x and want %.16x", len(got), len(want), at, got[at:], want[at:])
}

// describeStat returns the attributes on which all filesystems agree.
func describeStat(stat unix.Statx_t) string {
	if stat.Mode&unix.S_IFMT == unix.S_IFDIR {
		return fmt.Sprintf("mode %o, owner %d:%d", stat.Mode, stat.Uid, stat.Gid)
	}
	return fmt.Sprintf("mode %o, owner %d:%d, %d links, %d bytes", stat.Mode, stat.Uid, stat.Gid, stat.Nlink, stat.Size)
}

// describeEntry returns a file's attributes, its user's extended attributes, its target and the names in it.
func describeEntry(path string) (string, error) {
	stat, err := freshStat(unix.AT_FDCWD, path)
	if err != nil {
		return "", fmt.Errorf("stat %s: %w", path, err)
	}
	parts, buffer := []string{describeStat(stat)}, make([]byte, 64<<10)
	length, err := unix.Llistxattr(path, buffer)
	if err != nil {
		return "", fmt.Errorf("listxattr %s: %w", path, err)
	}
	for _, name := range slices.Sorted(strings.SplitSeq(string(buffer[:length]), "\x00")) {
		if strings.HasPrefix(name, "user.") {
			if length, err = unix.Lgetxattr(path, name, buffer); err != nil {
				return "", fmt.Errorf("getxattr %s of %s: %w", name, path, err)
			}
			parts = append(parts, fmt.Sprintf("%s=%q", name, buffer[:length]))
		}
	}
	switch stat.Mode & unix.S_IFMT {
	case unix.S_IFLNK:
		var target string
		target, err = os.Readlink(path)
		parts = append(parts, target)
	case unix.S_IFDIR:
		var entries []fs.DirEntry
		entries, err = os.ReadDir(path)
		parts = append(parts, fmt.Sprint(entries))
	}
	return strings.Join(parts, "; "), err
}

// compareTrees compares the tree dir with the tree reference. It calls visit with each pair of paths that agree.
func compareTrees(dir, reference string, visit func(path, referencePath string) error) error {
	return filepath.WalkDir(reference, func(referencePath string, entry fs.DirEntry, err error) error {
		path := dir + strings.TrimPrefix(referencePath, reference)
		got, gotErr := describeEntry(path)
		want, wantErr := describeEntry(referencePath)
		if err := errors.Join(err, gotErr, wantErr); err != nil {
			return err
		}
		if got != want {
			return fmt.Errorf("%s has\n%s\nbut should have\n%s", path, got, want)
		}
		if entry.Type().IsRegular() {
			if err := compareFiles(path, referencePath); err != nil {
				return err
			}
		}
		return visit(path, referencePath)
	})
}

// compareFiles reads the file at path both past the page cache and through it. The caller has compared the sizes.
func compareFiles(path, referencePath string) error {
	for _, flags := range []int{unix.O_DIRECT, 0} {
		file, err := os.OpenFile(path, os.O_RDONLY|flags, 0)
		if err != nil {
			return err
		}
		reference, err := os.Open(referencePath)
		if err == nil {
			err = errors.Join(compareData(file, reference), reference.Close())
		}
		if err = errors.Join(err, file.Close()); err != nil {
			return fmt.Errorf("%s, opened with flags %#x: %w", path, flags, err)
		}
	}
	return nil
}

// compareData skips ranges that are holes in both files, after the first piece. fsstress makes sparse files of gigabytes.
func compareData(file, reference *os.File) error {
	for offset := int64(0); offset < math.MaxInt64; {
		got, gotErr := readPiece(file, offset, pieces[0][:])
		want, wantErr := readPiece(reference, offset, pieces[1][:])
		if err := errors.Join(gotErr, wantErr, compareBytes(got, want)); err != nil {
			return fmt.Errorf("at offset %d: %w", offset, err)
		}
		next, gotErr := nextData(file, offset+pieceSize)
		nextWanted, wantErr := nextData(reference, offset+pieceSize)
		if err := errors.Join(gotErr, wantErr); err != nil {
			return err
		}
		offset = min(next, nextWanted)
	}
	return nil
}

const pieceSize = 1 << 20

// pieces are compareData's buffers. A workload compares one file at a time.
var pieces [2][pieceSize]byte

func readPiece(file *os.File, offset int64, buffer []byte) ([]byte, error) {
	count, err := file.ReadAt(buffer, offset)
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return buffer[:count], err
}

// nextData returns math.MaxInt64 if there is no more.
func nextData(file *os.File, offset int64) (int64, error) {
	next, err := file.Seek(offset, unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) {
		return math.MaxInt64, nil
	}
	return next, err
}

// descriptorPath returns a path that leads to an open file, even a deleted one.
func descriptorPath(descriptor int) string { return fmt.Sprint("/proc/self/fd/", descriptor) }
