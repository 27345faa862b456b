package fs

import (
	"encoding/binary"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// A reader is a goroutine that reads a request from /dev/fuse, handles it, replies, and reads the next. Most requests take less
// time to handle than it takes to wake a thread, and the kernel wakes a sleeping reader for each request if there is one. So
// the loop has three modes:
//
//   - While requests overlap or come from several threads, there are many readers. They sleep in read(2), and the last one to
//     take a request starts another.
//   - While one thread sends one request after another, a single reader remains. It polls for a moment before it sleeps
//     (spin.go), so the daemon's side of a request needs no wake-up at all.
//   - While all requests are instant (requestKind.instant), a few readers remain, and they poll too. Python programs that read
//     cached files send nothing else. They keep all cores busy, so a reader that was woken would first have to wait for a core.
//
// A handler may block for any length of time, and may depend on later requests. So whenever no reader is waiting for a request,
// one of three things holds:
//
//   - A new reader is starting.
//   - The standby is armed. It sleeps in epoll_wait(2), and becomes a reader when a request arrives. Arming and disarming it
//     costs two system calls, but wakes no thread.
//   - The watchdog is running, and arms the standby unless a reader comes back first. That costs nothing for each request, but
//     other requests can wait for two of its intervals. So it is only for requests that are nearly always brief.
//
// Most replies are written at once, so a reader counts as waiting from the moment that its handler returns. For the others, see
// requestKind.slowReply.

const (
	// serialStreak is how many requests in a row must come from one thread, without overlap, before the other readers leave.
	serialStreak = 8
	// instantStreak is how many requests in a row must be instant before the other readers leave.
	instantStreak = 64
	// coresPerInstantReader is how many cores' instant requests one reader can answer.
	coresPerInstantReader = 8
	// watchdogInterval is short beside any wait for the store, and long beside the cost of a timer.
	watchdogInterval = 2 * time.Millisecond
)

// requestLoop reads the requests of one mount.
type requestLoop struct {
	*dispatcher
	device     int
	poller     int // a clone of the device that never sleeps; -1 if there is none, and then no reader polls
	epoll      int // has endEvent, and also the device while the standby is armed
	endEvent   int // an eventfd that wakes the standby when the loop ends
	maxWaiting int
	fewWaiting int // takes the place of maxWaiting while all requests are instant
	start      time.Time
	buffers    *requestBuffers
	running    sync.WaitGroup // the readers, the standby, a drain, and the requests that are served aside
	// answered is told the id of each request whose reply has been sent.
	answered func(unique uint64)

	// paused is set during and after a drain, and its channel is closed when that is over. busy counts the readers that are not
	// waiting for that, and the requests that are served aside.
	paused atomic.Pointer[chan struct{}]
	busy   atomic.Int64

	mu      sync.Mutex // guards all below
	waiting int        // the readers that are polling or reading, or will be without blocking first
	// awaited has the requests in handlers by their ids, apart from those for which no program waits.
	awaited  map[uint64]*exchange
	taken    uint64        // counts all requests
	takenAt  time.Duration // when the last one came, since start
	thread   uint32        // sent the last request
	streak   int           // see serialStreak
	instants int           // see instantStreak
	spin     spinPolicy
	armed    bool
	ended    bool

	watchdog   *time.Timer
	watching   bool
	takenAtRun uint64 // the value of taken when the watchdog last ran
}

// newRequestLoop returns a loop for requests with up to maxData bytes of data. The caller must run it.
func newRequestLoop(all devices, d *dispatcher, maxData int) (*requestLoop, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, err
	}
	endEvent, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err != nil {
		return nil, errors.Join(err, unix.Close(epoll))
	}
	if err := unix.EpollCtl(epoll, unix.EPOLL_CTL_ADD, endEvent, &unix.EpollEvent{Events: unix.EPOLLIN}); err != nil {
		return nil, errors.Join(err, unix.Close(epoll), unix.Close(endEvent))
	}
	cores := min(runtime.NumCPU(), runtime.GOMAXPROCS(0))
	device, poller := int(all[0].Fd()), -1
	if len(all) > 1 {
		poller = int(all[1].Fd())
	}
	l := &requestLoop{
		dispatcher: d, device: device, poller: poller, epoll: epoll, endEvent: endEvent,
		maxWaiting: min(max(cores, 2), 16) + 1, fewWaiting: min(max(cores/coresPerInstantReader, 1), 4),
		awaited: map[uint64]*exchange{}, spin: spinPolicy{allowed: cores > 1 && poller >= 0}, start: time.Now(),
		buffers: newRequestBuffers(maxData), answered: func(uint64) {},
	}
	return l, nil
}

// run returns once the filesystem is unmounted and its last request has been answered.
func (l *requestLoop) run() {
	l.waiting = 1
	l.running.Go(l.standBy)
	l.read()
	l.running.Wait()
	l.close()
}

func (l *requestLoop) close() {
	_ = unix.Close(l.epoll)
	_ = unix.Close(l.endEvent)
}

// read is the life of a reader, which starts out counted in waiting.
func (l *requestLoop) read() {
	l.busy.Add(1)
	defer l.busy.Add(-1)
	var short shortRequest
	x := &exchange{interrupted: make(chan struct{})}
	for stays, spin := true, time.Duration(0); stays; {
		l.waitWhilePaused()
		buffer := l.buffers.get()
		m, outcome := spinForRequest(l.poller, *buffer, spin)
		x.device = l.poller
		if m == nil {
			var err error
			m, err = readRequest(l.device, *buffer)
			if errors.Is(err, unix.EAGAIN) {
				// A drain has made the device non-blocking.
				l.buffers.put(buffer)
				continue
			}
			if err != nil {
				l.end(err)
				return
			}
			x.device = l.device
		}
		held := l.buffers.hold(buffer, m, &short)
		x.request = held.message
		stays, spin = l.serve(x, outcome)
		l.buffers.release(held)
	}
}

// serveAside serves a request that no reader has read, in a goroutine of its own. It gives schedule the function that sends the reply.
func (l *requestLoop) serveAside(held heldRequest, device int, schedule func(send func())) {
	if l.interrupt(held.message) {
		l.buffers.release(held)
		return
	}
	x := &exchange{request: held.message, device: device, isCommon: held.isCommon(), interrupted: make(chan struct{})}
	unique := held.header().Unique
	l.mu.Lock()
	l.awaited[unique] = x
	l.mu.Unlock()
	l.busy.Add(1)
	l.running.Go(func() {
		defer l.busy.Add(-1)
		l.dispatch(x)
		l.mu.Lock()
		delete(l.awaited, unique)
		l.mu.Unlock()
		schedule(func() {
			l.answer(x)
			l.release(x)
			l.buffers.release(held)
		})
	})
}

// serve answers a request. It returns whether the reader waits for another, and for how long it polls first.
func (l *requestLoop) serve(x *exchange, outcome spinOutcome) (stays bool, spin time.Duration) {
	if l.interrupt(x.request) {
		return true, 0
	}
	kind := x.request.kind()
	x.isCommon = x.request.isCommon()
	if kind.instant {
		l.dispatch(x)
		defer l.release(x)
		stays, spin = l.passInstant(kind, outcome)
		l.send(x.device, x)
		return stays, spin
	}
	isWatched := l.take(x, kind, outcome)
	l.dispatch(x)
	defer l.release(x)
	if isWatched && kind.mayRunAhead && isReadable(l.device) {
		l.noteOverlap()
	}
	if kind.slowReply {
		l.answer(x)
		return l.comeBack(x, kind)
	}
	// The program may run as soon as it has the reply, even on this core. Its next request must not seem to overlap with this one.
	stays, spin = l.comeBack(x, kind)
	l.answer(x)
	return stays, spin
}

// answer sends a request's reply.
func (l *requestLoop) answer(x *exchange) {
	header := x.request.header()
	if header.Opcode == opInterrupt && l.poller >= 0 {
		// The reply must go to the descriptor that gave the interrupted request. The other one refuses it with ENOENT.
		l.send(l.poller, x)
		x.device = l.device
	}
	l.send(x.device, x)
	l.answered(header.Unique)
}

// interrupt handles an INTERRUPT for a common request, and reports whether the message was that. go-fuse handles any other, and
// has the kernel send it again if its request is not in a handler yet.
func (l *requestLoop) interrupt(m message) bool {
	in, _ := split[fuse.InterruptIn](m)
	if in == nil || in.Opcode != opInterrupt {
		return false
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	x := l.awaited[in.Unique]
	if x == nil || !x.isCommon {
		return false
	}
	if !x.wasInterrupted {
		x.wasInterrupted = true
		close(x.interrupted)
	}
	return true
}

// readRequest sleeps until it has a request, unless the descriptor is non-blocking.
func readRequest(descriptor int, buffer []byte) (message, error) {
	for {
		length, err := unix.Read(descriptor, buffer)
		// ENOENT means that a request was withdrawn while the kernel copied it.
		if !errors.Is(err, unix.EINTR) && !errors.Is(err, unix.ENOENT) {
			return buffer[:max(length, 0)], err
		}
	}
}

func (l *requestLoop) isSerial() bool { return l.streak == serialStreak }

// take notes that a reader has a request, and sees to it that the next one will be read. It reports whether it has left that to
// the watchdog.
func (l *requestLoop) take(x *exchange, kind requestKind, outcome spinOutcome) (isWatched bool) {
	now := time.Since(l.start)
	l.mu.Lock()
	// A timer pays only if it serves many requests.
	isFrequent := now-l.takenAt < watchdogInterval/2
	l.takenAt = now
	l.waiting--
	l.taken++
	l.instants = 0
	l.spin.record(outcome)
	if !kind.unawaited {
		l.noteSender(kind.thread)
		l.awaited[kind.unique] = x
	}
	startsReader := false
	switch {
	case l.waiting > 0:
	case kind.unlimited, l.isSerial() && (kind.unawaited || kind.brief) && isFrequent:
		// A flood of FORGETs must not start a flood of readers.
		l.startWatchdog()
		isWatched = true
	case l.isSerial() && l.arm():
	default:
		startsReader = true
		l.addWaiting()
	}
	l.mu.Unlock()
	if startsReader {
		l.running.Go(l.read)
	}
	return isWatched
}

// noteSender extends or ends the streak of one thread. The caller holds l.mu.
func (l *requestLoop) noteSender(thread uint32) {
	l.streak = min(l.streak+1, serialStreak)
	if len(l.awaited) > 0 || thread != l.thread {
		l.streak = 0
	}
	l.thread = thread
}

// passInstant is take and comeBack for an instant request, whose reader has counted as waiting all along.
func (l *requestLoop) passInstant(kind requestKind, outcome spinOutcome) (stays bool, spin time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.spin.record(outcome)
	l.noteSender(kind.thread)
	l.instants = min(l.instants+1, instantStreak)
	wanted, spin := l.fewWaiting, maxInstantSpin
	switch {
	case l.isSerial():
		wanted, spin = 1, maxSpin
	case l.instants < instantStreak:
		return true, 0
	}
	if l.waiting > wanted {
		l.waiting--
		return false, 0
	}
	if l.waiting < wanted && !l.ended {
		l.addWaiting()
		l.running.Go(l.read)
	}
	if !l.spin.shouldSpin() {
		return true, 0
	}
	return true, spin
}

// noteOverlap is for a request that another one has had to wait for.
func (l *requestLoop) noteOverlap() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.streak = 0
}

// comeBack decides whether a reader whose handler has returned waits for another request, and for how long it polls first.
func (l *requestLoop) comeBack(x *exchange, last requestKind) (stays bool, spin time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !last.unawaited {
		delete(l.awaited, last.unique)
	}
	if x.wasInterrupted {
		x.interrupted, x.wasInterrupted = make(chan struct{}), false
	}
	if l.ended || l.waiting >= l.maxWaiting || l.waiting > 0 && l.isSerial() {
		return false, 0
	}
	l.addWaiting()
	if l.isSerial() && last.small && l.spin.shouldSpin() {
		return true, maxSpin
	}
	return true, 0
}

// addWaiting counts one more waiting reader, who makes the standby unnecessary. The caller holds l.mu.
func (l *requestLoop) addWaiting() {
	l.waiting++
	if l.armed {
		// Changing the events instead would not do: the device's wake-ups name no event, and so they match any.
		l.armed = unix.EpollCtl(l.epoll, unix.EPOLL_CTL_DEL, l.device, nil) != nil
	}
}

// arm makes the standby wake up when there is a request. It fails if the kernel lacks memory, or if the user has as many
// epoll watches as are allowed. The caller holds l.mu.
func (l *requestLoop) arm() bool {
	if !l.armed {
		l.armed = unix.EpollCtl(l.epoll, unix.EPOLL_CTL_ADD, l.device, &unix.EpollEvent{Events: unix.EPOLLIN}) == nil
	}
	return l.armed
}

// standBy waits until a request finds no reader. It then starts the next standby, and becomes a reader.
func (l *requestLoop) standBy() {
	for {
		var events [1]unix.EpollEvent
		count, _ := unix.EpollWait(l.epoll, events[:], -1)
		l.mu.Lock()
		ended, isNeeded := l.ended, count > 0 && l.armed
		if isNeeded && !ended {
			l.addWaiting()
		}
		l.mu.Unlock()
		if ended {
			return
		}
		if isNeeded {
			l.running.Go(l.standBy)
			l.read()
			return
		}
	}
}

// startWatchdog is called with l.mu held.
func (l *requestLoop) startWatchdog() {
	if l.watching {
		return
	}
	l.watching, l.takenAtRun = true, l.taken
	if l.watchdog == nil {
		l.watchdog = time.AfterFunc(watchdogInterval, l.watch)
	} else {
		l.watchdog.Reset(watchdogInterval)
	}
}

// watch is one run of the watchdog. It runs again only if requests keep coming, so an idle mount has no timer.
func (l *requestLoop) watch() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.watching = false
	switch {
	case l.ended:
	case l.taken != l.takenAtRun:
		l.startWatchdog()
	case l.waiting == 0 && !l.arm():
		l.addWaiting()
		l.running.Go(l.read)
	}
}

// end is for a reader that cannot read. After an unmount, the kernel gives ENODEV to every reader.
func (l *requestLoop) end(cause error) {
	if !errors.Is(cause, unix.ENODEV) {
		l.options.Logger.Printf("cannot read from %s: %v; unmount, and mount again", device, cause)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.waiting--
	l.ended = true
	_, _ = unix.Write(l.endEvent, binary.NativeEndian.AppendUint64(nil, 1))
}
