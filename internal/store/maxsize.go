package store

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strconv"
	"strings"
)

// The stored cap is a file beside the superblock, and no record of the volume. So it is known before the volume is opened, it
// can be raised while the volume is full, and neither a restore nor a copy changes it.
const (
	maxSizeFile = "max_size"
	noMaxSize   = "none"
)

// MinMaxSize is the smallest cap that leaves room beside the reserve.
const MinMaxSize = 16 << 20

// StoredMaxSize reads the cap that is stored with the store, in bytes. Zero means none.
func (o *Opened) StoredMaxSize() (int64, error) {
	content, err := o.readMaxSizeFile()
	if errors.Is(err, fs.ErrNotExist) {
		return 0, nil
	}
	var bytes int64
	if err == nil {
		bytes, err = parseMaxSize(string(content))
	}
	if err != nil {
		return 0, fmt.Errorf("cannot read the max_size of store %s: %w", o.Location, err)
	}
	return bytes, nil
}

func (o *Opened) readMaxSizeFile() ([]byte, error) {
	if o.bucket != nil {
		return o.bucket.ReadSetting(maxSizeFile)
	}
	file, err := o.folder.OpenFile(maxSizeFile, os.O_RDONLY)
	if err != nil {
		return nil, err
	}
	content, err := io.ReadAll(io.LimitReader(file, 64))
	return content, errors.Join(err, file.Close())
}

// parseMaxSize accepts only what formatMaxSize writes, so a file that was cut short does not pass for a smaller cap.
func parseMaxSize(content string) (int64, error) {
	bytes, _ := strconv.ParseInt(strings.TrimSuffix(content, "\n"), 10, 64) // checked below
	if content != formatMaxSize(bytes) || bytes != 0 && bytes < MinMaxSize {
		return 0, errors.New("it is damaged; run gpufs set STORE max_size=SIZE, or max_size=none")
	}
	return bytes, nil
}

func formatMaxSize(bytes int64) string {
	if bytes == 0 {
		return noMaxSize + "\n"
	}
	return fmt.Sprintln(bytes)
}

// StoreMaxSize durably replaces the stored cap. The store must be open for writing.
func (o *Opened) StoreMaxSize(bytes int64) (err error) {
	content := []byte(formatMaxSize(bytes))
	if o.bucket != nil {
		err = o.bucket.WriteSetting(maxSizeFile, content)
	} else {
		err = o.folder.ReplaceFile(maxSizeFile, content)
	}
	if err != nil {
		return fmt.Errorf("cannot store the max_size of %s: %w; check that the store can be written, and that its disk has room", o.Location, err)
	}
	return nil
}
