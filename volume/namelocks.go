package volume

import "sync"

// nameLocks let files be made and removed in different directories at once. A change that reaches beyond one
// directory's entries locks the whole tree: a rename, the removal of a directory, and a new name for a file that may
// be losing its last.
type nameLocks struct {
	tree        sync.RWMutex
	directories [251]sync.RWMutex
}

const wholeTree Ino = 0

func (l *nameLocks) of(dir Ino) *sync.RWMutex { return &l.directories[dir%Ino(len(l.directories))] }

func (l *nameLocks) toRead(dir Ino) (unlock func()) {
	l.tree.RLock()
	l.of(dir).RLock()
	return func() {
		l.of(dir).RUnlock()
		l.tree.RUnlock()
	}
}

func (l *nameLocks) toChange(dir Ino) (unlock func()) {
	if dir == wholeTree {
		l.tree.Lock()
		return l.tree.Unlock
	}
	l.tree.RLock()
	l.of(dir).Lock()
	return func() {
		l.of(dir).Unlock()
		l.tree.RUnlock()
	}
}
