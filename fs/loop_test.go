package fs

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// patience ends a test that hangs. It is no measure of speed.
const patience = time.Minute

// gatedFilesystem is a directory in which the handlers for some names wait until the gate opens. Each other name is free, apart
// from "file", whose RELEASE waits.
type gatedFilesystem struct {
	fuse.RawFileSystem
	// arrived gets the interrupt channel of each handler that begins to wait.
	arrived chan (<-chan struct{})
	gate    chan struct{}
	open    func()
	// channels has as its keys the interrupt channels of the requests for free names.
	channels sync.Map
}

func (g *gatedFilesystem) wait(interrupted <-chan struct{}) {
	g.arrived <- interrupted
	<-g.gate
}

func (g *gatedFilesystem) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	out.Mode = syscall.S_IFREG | 0o777
	if in.NodeId == fuse.FUSE_ROOT_ID {
		out.Mode = syscall.S_IFDIR | 0o777
	}
	return fuse.OK
}

func (g *gatedFilesystem) Lookup(interrupted <-chan struct{}, _ *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	switch {
	case name == "file":
		out.NodeId, out.Mode = 2, syscall.S_IFREG|0o777
		return fuse.OK
	case strings.HasPrefix(name, "gated"):
		g.wait(interrupted)
	default:
		g.channels.Store(interrupted, true)
	}
	return fuse.ENOENT
}

func (g *gatedFilesystem) StatFs(interrupted <-chan struct{}, _ *fuse.InHeader, _ *fuse.StatfsOut) fuse.Status {
	g.wait(interrupted)
	return fuse.OK
}

func (g *gatedFilesystem) Ioctl(<-chan struct{}, *fuse.IoctlIn, []byte, *fuse.IoctlOut, []byte) fuse.Status {
	return fuse.Status(unix.ENOTTY)
}

func (g *gatedFilesystem) Release(interrupted <-chan struct{}, _ *fuse.ReleaseIn) {
	g.wait(interrupted)
}

type gatedMount struct {
	*gatedFilesystem
	loop   *requestLoop
	point  string
	served chan struct{}
}

func mountGated(t *testing.T) gatedMount {
	return mountGatedWith(t, connect)
}

func mountGatedWith(t *testing.T, connect func(fuse.RawFileSystem, string, *fuse.MountOptions) (*connection, error)) gatedMount {
	if os.Geteuid() != 0 {
		t.Skip("this needs root")
	}
	g := &gatedFilesystem{RawFileSystem: fuse.NewDefaultRawFileSystem(), arrived: make(chan (<-chan struct{}), 1000), gate: make(chan struct{})}
	g.open = sync.OnceFunc(func() { close(g.gate) })
	m := gatedMount{gatedFilesystem: g, point: t.TempDir(), served: make(chan struct{})}
	c, err := connect(g, m.point, Options{Source: "gated", Log: slog.New(slog.DiscardHandler)}.fuseOptions(false))
	require.NoError(t, err)
	m.loop = c.loop
	go func() {
		c.serve()
		close(m.served)
	}()
	t.Cleanup(func() {
		g.open()
		_ = unix.Unmount(m.point, unix.MNT_DETACH) // the test may have unmounted it
		receive(t, m.served)
	})
	require.NoError(t, refusePolls(m.point))
	return m
}

func receive[T comparable](t *testing.T, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(patience):
		require.FailNow(t, "the mount hangs")
	}
	return value
}

func (m gatedMount) lookUp(name string) error { return unix.Lstat(m.point+"/"+name, new(unix.Stat_t)) }

func (m gatedMount) loopIs(condition func(*requestLoop) bool) bool {
	m.loop.mu.Lock()
	defer m.loop.mu.Unlock()
	return condition(m.loop)
}

// afterSerialWork sends requests from a new thread until the loop has a single reader, and then makes a call on that thread. It
// returns the thread's id and the call's result.
func (m gatedMount) afterSerialWork(t *testing.T, call func() error) (thread int, result <-chan error) {
	started, done := make(chan int, 1), make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		for i := 0; i < 100 || !m.loopIs(func(l *requestLoop) bool { return l.isSerial() && l.waiting == 1 }); i++ {
			_ = m.lookUp("free")
		}
		started <- unix.Gettid()
		done <- call()
	}()
	return receive(t, started), done
}

// gatedCalls each send a request of another kind, which then waits at the gate.
var gatedCalls = map[string]func(gatedMount) error{
	"brief": func(m gatedMount) error {
		if err := m.lookUp("gated"); !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("the lookup gave %w", err)
		}
		return nil
	},
	"slow": func(m gatedMount) error { return unix.Statfs(m.point, new(unix.Statfs_t)) },
	"unawaited": func(m gatedMount) error {
		descriptor, err := unix.Open(m.point+"/file", unix.O_RDONLY|unix.O_CLOEXEC, 0)
		if err != nil {
			return err
		}
		return unix.Close(descriptor)
	},
}

func TestALoneReaderThatBlocksKeepsNoRequestFromBeingRead(t *testing.T) {
	for name, call := range gatedCalls {
		t.Run(name, func(t *testing.T) {
			m := mountGated(t)
			_, blocked := m.afterSerialWork(t, func() error { return call(m) })
			receive(t, m.arrived)

			other := make(chan error, 1)
			go func() { other <- m.lookUp("other") }()
			require.ErrorIs(t, receive(t, other), unix.ENOENT)
			m.open()
			require.NoError(t, receive(t, blocked))
		})
	}
}

func TestHundredsOfRequestsBlockAtOnceAndTheirReadersLeave(t *testing.T) {
	const count = 300
	m := mountGated(t)
	results := make(chan error, count)
	for i := range count {
		go func() { results <- m.lookUp(fmt.Sprint("gated", i)) }()
	}
	for range count {
		receive(t, m.arrived)
	}
	require.ErrorIs(t, m.lookUp("other"), unix.ENOENT)
	m.open()
	for range count {
		require.ErrorIs(t, receive(t, results), unix.ENOENT)
	}
	// An INTERRUPT for one of the runtime's own signals may outlast its request.
	require.Eventually(t, func() bool {
		return m.loopIs(func(l *requestLoop) bool { return l.waiting <= l.maxWaiting && len(l.awaited) == 0 })
	}, patience, time.Millisecond)
}

// askIfTerminal sends the ioctl of isatty(3).
func askIfTerminal(descriptor int) error {
	_, err := unix.IoctlGetTermios(descriptor, unix.TCGETS)
	return err
}

func TestInstantRequestsKeepFewReadersAndHoldUpNoOthers(t *testing.T) {
	const count = 30
	m := mountGated(t)
	descriptor, err := unix.Open(m.point+"/file", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	require.NoError(t, err)
	defer func() { require.NoError(t, unix.Close(descriptor)) }()

	var askers sync.WaitGroup
	defer askers.Wait()
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	for range 4 {
		askers.Go(func() {
			for ctx.Err() == nil {
				assert.ErrorIs(t, askIfTerminal(descriptor), unix.ENOTTY)
			}
		})
	}
	hasFewReaders := func() bool {
		return m.loopIs(func(l *requestLoop) bool { return l.instants == instantStreak && l.waiting <= l.fewWaiting })
	}
	results := make(chan error, count)
	for i := range count {
		require.Eventually(t, hasFewReaders, patience, time.Millisecond)
		go func() { results <- m.lookUp(fmt.Sprint("gated", i)) }()
		receive(t, m.arrived)
	}
	m.open()
	for range count {
		require.ErrorIs(t, receive(t, results), unix.ENOENT)
	}
	require.Eventually(t, hasFewReaders, patience, time.Millisecond)
}

func TestACloneGivesRequestsWithoutSleepingAndTakesTheirReplies(t *testing.T) {
	m := mountGatedWith(t, func(handler fuse.RawFileSystem, point string, options *fuse.MountOptions) (*connection, error) {
		c, err := connect(handler, point, options)
		require.NoError(t, err)
		require.GreaterOrEqual(t, c.loop.poller, 0)
		// The loop has not started, so the only request goes to this test.
		buffer := *c.loop.buffers.get()
		request, outcome := spinForRequest(c.loop.poller, buffer, time.Microsecond)
		require.Nil(t, request)
		require.Equal(t, spinMiss, outcome)

		result := make(chan error, 1)
		go func() { result <- unix.Statfs(point, new(unix.Statfs_t)) }()
		for request.header().Opcode == 0 || request.header().Opcode == opInterrupt {
			request, _ = spinForRequest(c.loop.poller, buffer, maxSpin)
		}
		x := &exchange{request: request, buffer: new(make([]byte, maxFixedReply))}
		x.setReply(fuse.EROFS, 0)
		c.loop.send(c.loop.poller, x)
		require.ErrorIs(t, receive(t, result), unix.EROFS)
		return c, nil
	})
	require.ErrorIs(t, m.lookUp("free"), unix.ENOENT)
}

// The kernel sends an INTERRUPT again if the reply to it is EAGAIN, but only if that reply goes to the descriptor that gave the request.
func TestAnEarlyInterruptOfAPolledRequestIsSentAgain(t *testing.T) {
	thread, result := make(chan int, 1), make(chan error, 1)
	mountGatedWith(t, func(handler fuse.RawFileSystem, point string, options *fuse.MountOptions) (*connection, error) {
		c, err := connect(handler, point, options)
		require.NoError(t, err)
		go func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			thread <- unix.Gettid()
			result <- unix.Statfs(point, new(unix.Statfs_t))
		}()
		// The loop has not started, so this test gets the request, and no handler ever has it.
		buffer := *c.loop.buffers.get()
		polled := &exchange{buffer: new(make([]byte, maxFixedReply))}
		for polled.request == nil {
			polled.request, _ = spinForRequest(c.loop.poller, buffer, maxSpin)
		}
		defer func() {
			polled.setReply(fuse.EROFS, 0)
			c.loop.send(c.loop.poller, polled)
		}()
		require.NoError(t, unix.Tgkill(os.Getpid(), receive(t, thread), unix.SIGWINCH))

		interrupt := &exchange{device: c.loop.device}
		interrupt.request, err = readRequest(c.loop.device, *c.loop.buffers.get())
		require.NoError(t, err)
		require.EqualValues(t, opInterrupt, interrupt.request.header().Opcode)
		// With two readers waiting, serve starts no other.
		c.loop.waiting = 2
		c.loop.serve(interrupt, spinSkipped)
		assert.True(t, isReadable(c.loop.device), "the kernel has not sent the INTERRUPT again")
		return c, nil
	})
	require.ErrorIs(t, receive(t, result), unix.EROFS)
}

func TestAnInterruptReachesItsOwnRequestOnly(t *testing.T) {
	for _, name := range []string{"brief", "slow"} {
		t.Run(name, func(t *testing.T) {
			m := mountGated(t)
			thread, result := m.afterSerialWork(t, func() error { return gatedCalls[name](m) })
			interrupted := receive(t, m.arrived)
			// Go handles this signal, and otherwise ignores it.
			require.NoError(t, unix.Tgkill(os.Getpid(), thread, unix.SIGWINCH))
			receive(t, interrupted)
			m.open()
			require.NoError(t, receive(t, result))

			m.channels.Clear()
			for range 300 {
				require.ErrorIs(t, m.lookUp("free"), unix.ENOENT)
			}
			_, isReused := m.channels.Load(interrupted)
			require.False(t, isReused)
		})
	}
}

func TestAnIdleMountHasNoTimerAndPollsNoMore(t *testing.T) {
	m := mountGated(t)
	_, result := m.afterSerialWork(t, func() error { return nil })
	require.NoError(t, receive(t, result))
	require.Eventually(t, func() bool {
		stacks := make([]byte, 1<<20)
		stacks = stacks[:runtime.Stack(stacks, true)]
		// Every reader is in read(2).
		sleeping := strings.Count(string(stacks), "fs.readRequest")
		return m.loopIs(func(l *requestLoop) bool { return l.waiting == sleeping && !l.watching && !l.armed })
	}, patience, time.Millisecond)
}

func TestServingEndsAfterTheLastHandlerAndClosesItsDescriptors(t *testing.T) {
	descriptors := func() (count int) {
		entries, err := os.ReadDir("/proc/self/fd")
		require.NoError(t, err)
		for _, entry := range entries {
			target, _ := os.Readlink("/proc/self/fd/" + entry.Name())
			if target == device || strings.HasPrefix(target, "anon_inode:[event") {
				count++
			}
		}
		return count
	}
	before := descriptors()
	m := mountGated(t)
	_, result := m.afterSerialWork(t, func() error { return gatedCalls["brief"](m) })
	receive(t, m.arrived)

	// A forced unmount ends the connection, although the mount is busy.
	require.NoError(t, unix.Unmount(m.point, unix.MNT_FORCE|unix.MNT_DETACH))
	require.ErrorIs(t, receive(t, result), unix.ECONNABORTED)
	require.Eventually(t, func() bool { return m.loopIs(func(l *requestLoop) bool { return l.ended }) }, patience, time.Millisecond)
	select {
	case <-m.served:
		require.FailNow(t, "serving has ended before a handler")
	default:
	}
	m.open()
	receive(t, m.served)
	require.Equal(t, before, descriptors())
}

func TestPollingGoesOnOnlyWhileItPays(t *testing.T) {
	const requests = 10000
	spinsOf := func(p *spinPolicy, comesInTime func(request int) bool) (spins int) {
		for i := range requests {
			if !p.shouldSpin() {
				continue
			}
			spins++
			if comesInTime(i) {
				p.record(spinHit)
			} else {
				p.record(spinMiss)
			}
		}
		return spins
	}
	always, never := func(int) bool { return true }, func(int) bool { return false }
	require.Zero(t, spinsOf(&spinPolicy{}, always))

	p := &spinPolicy{allowed: true}
	require.Equal(t, requests, spinsOf(p, always))
	require.Equal(t, requests, spinsOf(p, func(i int) bool { return i%10 != 0 }))
	require.Less(t, spinsOf(p, never), requests/100)
	require.Less(t, spinsOf(p, func(i int) bool { return i%2 == 0 }), requests/50)
	require.GreaterOrEqual(t, spinsOf(p, always), requests-maxSpinPause)
}
