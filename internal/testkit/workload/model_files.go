package workload

import (
	"bytes"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// This file has the model's calls on open files.

func (m *model) callOnFile(slot int) error {
	return pick(m, m.write, m.write, m.write, m.write, m.read, m.read, m.truncate, m.fallocate, m.clone, m.writeMapping, m.readMapping,
		m.changeXattr, m.changeXattr, m.changeAttributes, m.lock, m.flushOrEvict)(slot)
}

func (m *model) changeFile(slot int, description string, call func(file int) error) error {
	_, err := m.change(fmt.Sprint(description, " in slot ", slot), func(s *side) error { return call(s.files[slot]) }, openFile(slot))
	return err
}

func (m *model) closeSlot(slot int) error {
	if m.plain.files[slot] == closed {
		return nil
	}
	_, err := m.both(fmt.Sprint("close slot ", slot), func(s *side) (err error) {
		if s.mappings[slot] != nil {
			err = unix.Munmap(s.mappings[slot])
		}
		err = errors.Join(err, unix.Close(s.files[slot]))
		s.files[slot], s.mappings[slot] = closed, nil
		return err
	})
	return err
}

// randomRange returns a range within maxFileSize. All orders of magnitude are about equally likely for its length, and it
// often consists of whole pages or blocks.
func (m *model) randomRange() (offset int64, length int) {
	unit := pick(m, 1, 1, 4<<10, 64<<10)
	length = (m.random.IntN(1<<m.random.IntN(19))/unit + 1) * unit
	return int64(m.random.IntN(maxFileSize-length) / unit * unit), length
}

func (m *model) randomData(length int) []byte {
	return m.noise[m.random.IntN(len(m.noise)-length):][:length]
}

func (m *model) size(slot int) int64 {
	// The descriptor is open, so the call cannot fail.
	stat, _ := freshStat(m.plain.files[slot], "")
	return int64(stat.Size)
}

// write appends if the file was opened with O_APPEND, whatever the offset.
func (m *model) write(slot int) error {
	offset, length := m.randomRange()
	data := m.randomData(length)
	return m.changeFile(slot, fmt.Sprintf("write %d bytes at %d", length, offset), func(file int) error {
		written, err := unix.Pwrite(file, data, offset)
		if err == nil && written != length {
			return fmt.Errorf("only %d bytes were written", written)
		}
		return err
	})
}

func (m *model) read(slot int) error {
	offset, length := m.randomRange()
	return m.query(fmt.Sprintf("read %d bytes at %d in slot %d", length, offset, slot), func(s *side) ([]byte, error) {
		data := make([]byte, length)
		count, err := unix.Pread(s.files[slot], data, offset)
		return data[:max(count, 0)], err
	})
}

func (m *model) truncate(slot int) error {
	size, _ := m.randomRange()
	return m.changeFile(slot, fmt.Sprint("truncate to ", size), func(file int) error { return unix.Ftruncate(file, size) })
}

func (m *model) fallocate(slot int) error {
	offset, length := m.randomRange()
	const punch = unix.FALLOC_FL_PUNCH_HOLE | unix.FALLOC_FL_KEEP_SIZE
	mode := pick[uint32](m, 0, punch, punch)
	return m.changeFile(slot, fmt.Sprintf("fallocate %d bytes at %d with mode %d", length, offset, mode), func(file int) error {
		return unix.Fallocate(file, mode, offset, int64(length))
	})
}

// clone copies a range from another file. gpufs shares the blocks if the offsets are aligned.
func (m *model) clone(slot int) error {
	source := m.random.IntN(slots)
	from, length := m.randomRange()
	to, _ := m.randomRange()
	to = pick(m, from, to)
	if m.inodeAt(openFile(source)) == m.inodeAt(openFile(slot)) {
		return nil
	}
	_, err := m.change(fmt.Sprintf("copy %d bytes at %d in slot %d to %d in slot %d", length, from, source, to, slot), func(s *side) error {
		for from, to, end := from, to, from+int64(length); from < end; {
			if count, err := unix.CopyFileRange(s.files[source], &from, s.files[slot], &to, int(end-from), 0); count <= 0 {
				return err
			}
		}
		return nil
	}, openFile(slot))
	return err
}

// mappedRange maps the file if it is not mapped yet, and returns a range of the mapping that lies within the file. The
// range is empty if there is none. The mapping stays until the slot is closed.
func (m *model) mappedRange(slot int) (start, end int64, err error) {
	// Only some slots are mapped, because the times of a mapped file cannot be checked.
	if slot%3 != 0 {
		return 0, 0, nil
	}
	if m.plain.mappings[slot] == nil {
		mapped, err := m.both(fmt.Sprint("map slot ", slot), func(s *side) (err error) {
			s.mappings[slot], err = unix.Mmap(s.files[slot], 0, maxFileSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
			return err
		})
		if !mapped {
			return 0, 0, err
		}
		m.inodeAt(openFile(slot)).wasMapped = true
	}
	start, length := m.randomRange()
	return start, min(start+int64(length), m.size(slot)), nil
}

func (m *model) writeMapping(slot int) error {
	start, end, err := m.mappedRange(slot)
	if start >= end {
		return err
	}
	data := m.randomData(int(end - start))
	_, err = m.both(fmt.Sprintf("store %d bytes at %d in slot %d", len(data), start, slot), func(s *side) error {
		copy(s.mappings[slot][start:], data)
		return nil
	})
	return err
}

func (m *model) readMapping(slot int) error {
	start, end, err := m.mappedRange(slot)
	if start >= end {
		return err
	}
	return m.query(fmt.Sprintf("load %d bytes at %d in slot %d", end-start, start, slot), func(s *side) ([]byte, error) {
		return bytes.Clone(s.mappings[slot][start:end]), nil
	})
}

func (m *model) changeXattr(slot int) error {
	name, value := pick(m, "user.x", "user.y"), m.randomData(1+m.random.IntN(100))
	if m.random.IntN(3) == 0 {
		return m.changeFile(slot, "remove "+name, func(file int) error { return unix.Fremovexattr(file, name) })
	}
	flags := pick(m, 0, unix.XATTR_CREATE, unix.XATTR_REPLACE)
	return m.changeFile(slot, fmt.Sprint("set ", name, " with flags ", flags), func(file int) error { return unix.Fsetxattr(file, name, value, flags) })
}

func (m *model) changeAttributes(slot int) error {
	if m.random.IntN(2) == 0 {
		mode := 0o600 | m.random.Uint32N(0o200)
		return m.changeFile(slot, fmt.Sprintf("chmod %o", mode), func(file int) error { return unix.Fchmod(file, mode) })
	}
	when := unix.NsecToTimeval(m.random.Int64N(1e18))
	return m.changeFile(slot, "set the times", func(file int) error { return unix.Futimes(file, []unix.Timeval{when, when}) })
}

// lock takes or drops a lock. It meets those of other slots that have the same file.
func (m *model) lock(slot int) (err error) {
	if m.random.IntN(2) == 0 {
		how := pick(m, unix.LOCK_SH, unix.LOCK_EX, unix.LOCK_UN)
		_, err = m.both(fmt.Sprint("flock ", how, " in slot ", slot), func(s *side) error { return unix.Flock(s.files[slot], how|unix.LOCK_NB) })
		return err
	}
	lock := unix.Flock_t{Type: pick[int16](m, unix.F_WRLCK, unix.F_UNLCK), Start: m.random.Int64N(4), Len: 2}
	_, err = m.both(fmt.Sprint("lock ", lock, " in slot ", slot), func(s *side) error {
		return unix.FcntlFlock(uintptr(s.files[slot]), unix.F_OFD_SETLK, &lock)
	})
	return err
}

// flushOrEvict syncs the file, or drops its pages from the kernel's cache so that later reads reach the daemon.
func (m *model) flushOrEvict(slot int) error {
	description, err := "evict", unix.Fadvise(m.tested.files[slot], 0, 0, unix.FADV_DONTNEED)
	if err == nil && m.Syncs && m.random.IntN(4) == 0 {
		description, err = "fsync", unix.Fsync(m.tested.files[slot])
	}
	m.history = append(m.history, fmt.Sprint(description, " slot ", slot))
	if err != nil {
		return fmt.Errorf("%s slot %d: %w", description, slot, err)
	}
	return nil
}
