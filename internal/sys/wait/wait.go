// Package wait provides blocking operations that a context can end.
//
// Each operation first tries to succeed at once, and calls ctx.Done only if it has to block. A FUSE request's context
// starts to watch its caller when Done is called, and most requests should not pay for that.
package wait

import (
	"context"
	"sync"
)

// For blocks until the channel is closed or the context ends.
func For(ctx context.Context, closed <-chan struct{}) error {
	select {
	case <-closed:
		return nil
	default:
	}
	select {
	case <-closed:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// InBackground runs work in a goroutine of the group, and returns its result. If the context ends first, it returns the
// context's error, and the work goes on.
func InBackground(ctx context.Context, group *sync.WaitGroup, work func() error) error {
	var result error
	finished := make(chan struct{})
	group.Go(func() {
		defer close(finished)
		result = work()
	})
	if err := For(ctx, finished); err != nil {
		return err
	}
	return result
}

// Mutex is a lock that may be held during slow work. Waiters get it in order of arrival, and any goroutine may unlock
// it. The zero value is unlocked.
type Mutex struct {
	once sync.Once
	held chan struct{} // has one element while the lock is held
}

func (m *Mutex) channel() chan struct{} {
	m.once.Do(func() { m.held = make(chan struct{}, 1) })
	return m.held
}

// TryLock takes the lock if it is free.
func (m *Mutex) TryLock() bool {
	select {
	case m.channel() <- struct{}{}:
		return true
	default:
		return false
	}
}

// Lock takes the lock, or returns the context's error without it.
func (m *Mutex) Lock(ctx context.Context) error {
	_, err := m.LockUnless(ctx, nil)
	return err
}

// LockUnless is like Lock, but also gives up, without an error, when the channel is closed.
func (m *Mutex) LockUnless(ctx context.Context, closed <-chan struct{}) (locked bool, err error) {
	if m.TryLock() {
		return true, nil
	}
	select {
	case m.held <- struct{}{}:
		return true, nil
	case <-closed:
		return false, nil
	case <-ctx.Done():
		return false, ctx.Err()
	}
}

// Unlock releases the lock, which must be held.
func (m *Mutex) Unlock() { <-m.held }

// Cond is a condition variable. The caller guards it with the same mutex as the condition. The zero value is ready.
type Cond struct {
	changed chan struct{} // nil while nobody waits
}

// Wait releases the mutex until the next Broadcast or the end of the context. It always returns with the mutex held.
func (c *Cond) Wait(ctx context.Context, mu *sync.Mutex) error {
	if c.changed == nil {
		c.changed = make(chan struct{})
	}
	changed := c.changed
	mu.Unlock()
	defer mu.Lock()
	return For(ctx, changed)
}

// Broadcast wakes all waiters. The caller holds the mutex.
func (c *Cond) Broadcast() {
	if c.changed != nil {
		close(c.changed)
		c.changed = nil
	}
}
