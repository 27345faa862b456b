package blockstore

import (
	"errors"
	"io/fs"
	"slices"
	"syscall"
)

// Checkpoints lists the commits for which there is a checkpoint file, newest first. A crash can leave the
// newest one torn, but in that case the one before it still exists.
func (l *Log) Checkpoints() []uint64 {
	numbers := l.numbers(Checkpoint)
	slices.Reverse(numbers)
	return numbers
}

// ReadCheckpoint calls each with the parts of a checkpoint. It can fail after some calls.
func (l *Log) ReadCheckpoint(commit uint64, each func(part []byte) error) error {
	name := Name{Checkpoint, commit}
	file, err := l.disk.Open(name)
	if err != nil {
		return err
	}
	reader := recordReader{id: l.id, name: name, file: file}
	return errors.Join(reader.parts(commit, each), file.Close())
}

// WriteCheckpoint stores the whole index as it is at a commit, and reads it back. Only then does it remove the
// files that the checkpoint replaces. Only one call may run at a time, but Append may run meanwhile.
func (l *Log) WriteCheckpoint(commit uint64, export func(part func([]byte) error) error) error {
	return l.WriteCheckedCheckpoint(commit, export, func() error { return l.ReadCheckpoint(commit, func([]byte) error { return nil }) })
}

// WriteCheckedCheckpoint is like WriteCheckpoint, for parts that have a check of their own. readBack must read the whole
// checkpoint, and return ErrDamaged if it is not to be relied on.
func (l *Log) WriteCheckedCheckpoint(commit uint64, export func(part func([]byte) error) error, readBack func() error) error {
	name := Name{Checkpoint, commit}
	err := fs.ErrNotExist
	if slices.Contains(l.Checkpoints(), commit) {
		err = readBack()
	}
	// An existing checkpoint is replaced only if it is proven to be damaged.
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, ErrDamaged) || errors.Is(err, syscall.EIO) {
		err = l.createCheckpoint(name, export, readBack)
	}
	if err != nil {
		return err
	}
	if err := l.syncCheckpoint(name); err != nil {
		return err
	}
	return l.removeReplaced(commit)
}

func (l *Log) createCheckpoint(name Name, export func(func([]byte) error) error, readBack func() error) error {
	write := func(file File) (int64, error) { return l.exportTo(file, name.Number, export) }
	size, err := l.writeInFreeSpace(name, write)
	var taken spare
	if IsFull(err) {
		var found bool
		if taken, found = l.space.takeLogSpare(0, 0); found {
			size, err = l.writeSpare(taken, name, write)
		}
	}
	if err == nil {
		err = readBack()
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if err != nil {
		// If the removal fails, a torn checkpoint remains, which readers skip. An object is never torn.
		if (!l.disk.WriteOnce() || errors.Is(err, ErrDamaged)) && l.disk.Remove(name) == nil {
			l.forget(name)
		}
		return err
	}
	l.checkpoints[name.Number], l.allocated[name] = size, taken.size
	return nil
}

func (l *Log) writeInFreeSpace(name Name, write func(File) (int64, error)) (size int64, err error) {
	var file File
	err = l.space.Spend(Optional, func() (err error) {
		file, err = l.disk.Create(name)
		return err
	})
	if err != nil {
		return 0, err
	}
	if size, err = write(file); err == nil {
		err = file.Sync()
	}
	return size, errors.Join(err, file.Close())
}

func (l *Log) exportTo(file File, commit uint64, export func(func([]byte) error) error) (size int64, err error) {
	err = l.encodeParts(commit, export, func(raw []byte) error {
		err := l.space.Spend(Optional, func() error { return file.WriteAt([][]byte{raw}, size) })
		size += int64(len(raw))
		return err
	})
	return size, err
}

// encodeParts calls each with the record of every part that export gives, and then with an empty last record.
func (l *Log) encodeParts(commit uint64, export func(func([]byte) error) error, each func(raw []byte) error) error {
	next := record{commit: commit}
	encode := func(payload []byte) error {
		next.payload = payload
		raw := next.encode(l.id)
		next.part++
		return each(raw)
	}
	if err := export(encode); err != nil {
		return err
	}
	next.last = true
	return encode(nil)
}

// syncCheckpoint flushes a checkpoint and its name. It is also needed for an existing one, which a killed daemon may have
// written and not flushed.
func (l *Log) syncCheckpoint(name Name) error {
	file, err := l.disk.Open(name)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close(), l.disk.SyncNames(Checkpoint))
}

// removeReplaced removes the files that the checkpoint of a commit makes unnecessary.
func (l *Log) removeReplaced(commit uint64) error {
	files := l.Files()
	l.mu.Lock()
	defer l.mu.Unlock()
	defer l.updateUsage()
	// Appends to the current journal file end here, so that this checkpoint or the next can remove it.
	if err := l.closeFile(); err != nil {
		return err
	}
	for i, name := range files {
		replaced := name.Number < commit
		if name.Kind == Journal {
			end := l.appended
			if i+1 < len(files) {
				end = files[i+1].Number - 1
			}
			replaced = name.Number <= commit && end <= commit
			if l.disk.WriteOnce() {
				// Fences stay. So does the newest commit, which tells a follower that it has fallen behind.
				replaced = name.Number <= commit && i+1 < len(files) && l.journals[name.Number] != fenceSize
			}
		}
		if replaced {
			if err := l.remove(name); err != nil {
				return err
			}
		}
	}
	return nil
}

func (l *Log) remove(name Name) error {
	err := l.space.discard(name, max(l.filesOf(name.Kind)[name.Number], l.allocated[name]))
	if err == nil {
		l.forget(name)
	}
	return err
}

func (l *Log) forget(name Name) {
	delete(l.filesOf(name.Kind), name.Number)
	delete(l.allocated, name)
}

// Abandon permanently removes the log files that come after a commit. A repair calls it once it has written a checkpoint
// of that commit, and has set those files aside.
func (l *Log) Abandon(after uint64) error {
	if err := l.AcceptLoss(after); err != nil {
		return err
	}
	files := l.Files()
	l.mu.Lock()
	defer l.mu.Unlock()
	defer l.updateUsage()
	for _, name := range files {
		if name.Number > after {
			if err := errors.Join(l.remove(name), l.disk.SyncNames(name.Kind)); err != nil {
				return err
			}
		}
	}
	return nil
}
