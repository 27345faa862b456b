package fs

import (
	"errors"
	"fmt"
	"math/bits"
	"sync"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/sys/measure"
)

// dispatcher passes requests to their handlers, and makes the replies.
//
// go-fuse's ProtocolServer can do that for any request, but it allocates a kilobyte for each, and copies the data of a READ. So
// the dispatcher itself decodes the few requests that programs send for every file, and leaves the rest to go-fuse.
type dispatcher struct {
	handler  fuse.RawFileSystem
	protocol *fuse.ProtocolServer
	options  *fuse.MountOptions
	counters *measure.Requests
	// initReply is the answer to the INIT.
	initReply []byte
	// replyBuffers[n] holds buffers for replies with up to 1<<n bytes of data.
	replyBuffers [33]sync.Pool
}

// newDispatcher returns the dispatcher of a connection that has begun with the given INIT.
func newDispatcher(handler fuse.RawFileSystem, options *fuse.MountOptions, init *fuse.InitIn) (*dispatcher, error) {
	d := &dispatcher{handler: handler, protocol: fuse.NewProtocolServer(handler, options), options: options, counters: countersOf(handler)}
	// go-fuse makes the reply. The layout of some later requests depends on it.
	reply := make([]byte, maxFixedReply)
	length, status := d.protocol.HandleRequest([][]byte{bytesOf(init)}, [][]byte{reply})
	if !status.Ok() || length <= int(outHeaderSize) {
		return nil, fmt.Errorf("the kernel's version %d.%d of FUSE is not supported", init.Major, init.Minor)
	}
	d.initReply = reply[:length]
	return d, nil
}

// negotiated returns what the kernel was told in the reply to its INIT.
func (d *dispatcher) negotiated() *fuse.InitOut {
	return (*fuse.InitOut)(unsafe.Pointer(&d.initReply[outHeaderSize]))
}

const (
	outHeaderSize = unsafe.Sizeof(fuse.OutHeader{})
	// maxFixedReply has room for any reply but its data.
	maxFixedReply = 512
)

// exchange is a request and its reply. A reader uses the same one for all its requests.
type exchange struct {
	request message
	// device is the descriptor that gave the request.
	device int
	// isCommon is request.isCommon().
	isCommon bool
	// interrupted is closed when the kernel sends an INTERRUPT for a common request. requestLoop.mu guards wasInterrupted.
	interrupted    chan struct{}
	wasInterrupted bool
	// reply is empty if the request takes none.
	reply [][]byte
	// stripe is where the reader counts its requests.
	stripe *measure.Stripe

	// The reply points into these two, until release.
	buffer *[]byte
	result fuse.ReadResult
}

// dispatch handles a request, and sets its reply. The caller must then call release.
func (d *dispatcher) dispatch(x *exchange) {
	defer d.count(x, startTiming(x.request))
	class := bits.Len(uint(max(x.request.wantedBytes(), 1) - 1))
	x.buffer, _ = d.replyBuffers[class].Get().(*[]byte)
	if x.buffer == nil {
		x.buffer = new(make([]byte, maxFixedReply+1<<class))
	}
	if x.isCommon {
		d.dispatchCommon(x)
		return
	}
	length, status := d.protocol.HandleRequest([][]byte{x.request}, [][]byte{*x.buffer})
	if !status.Ok() {
		x.setReply(status, 0)
	} else if length > 0 {
		x.reply = append(x.reply, (*x.buffer)[:length])
	}
}

// release frees what a reply holds.
func (d *dispatcher) release(x *exchange) {
	if x.result != nil {
		x.result.Done()
	}
	d.replyBuffers[bits.Len(uint(len(*x.buffer)-maxFixedReply-1))].Put(x.buffer)
	clear(x.reply)
	x.request, x.reply, x.buffer, x.result = nil, x.reply[:0], nil, nil
}

// dispatchCommon handles a request for which isCommon is true.
func (d *dispatcher) dispatchCommon(x *exchange) {
	defer func() {
		if cause := recover(); cause != nil {
			x.setReply(d.options.PanicHandler(cause), 0)
		}
	}()
	header, rest := split[fuse.InHeader](x.request)
	switch header.Opcode {
	case opLookup:
		out := replyPart[fuse.EntryOut](x)
		x.setReply(d.handler.Lookup(x.interrupted, header, nameIn(rest), out), unsafe.Sizeof(*out))
	case opForget:
		in, _ := split[fuse.ForgetIn](x.request)
		d.handler.Forget(in.NodeId, in.Nlookup)
	case opGetAttr:
		in, _ := split[fuse.GetAttrIn](x.request)
		out := replyPart[fuse.AttrOut](x)
		x.setReply(d.handler.GetAttr(x.interrupted, in, out), unsafe.Sizeof(*out))
	case opSetAttr:
		in, _ := split[fuse.SetAttrIn](x.request)
		out := replyPart[fuse.AttrOut](x)
		x.setReply(d.handler.SetAttr(x.interrupted, in, out), unsafe.Sizeof(*out))
	case opGetXAttr:
		in, name := split[fuse.GetXAttrIn](x.request)
		d.getXAttr(x, in, nameIn(name))
	case opCreate:
		in, name := split[fuse.CreateIn](x.request)
		out := replyPart[fuse.CreateOut](x)
		x.setReply(d.handler.Create(x.interrupted, in, nameIn(name), out), unsafe.Sizeof(*out))
	case opUnlink:
		x.setReply(d.handler.Unlink(x.interrupted, header, nameIn(rest)), 0)
	case opOpen:
		in, _ := split[fuse.OpenIn](x.request)
		out := replyPart[fuse.OpenOut](x)
		x.setReply(d.handler.Open(x.interrupted, in, out), unsafe.Sizeof(*out))
	case opRead:
		in, _ := split[fuse.ReadIn](x.request)
		d.read(x, in)
	case opWrite:
		in, data := split[fuse.WriteIn](x.request)
		written, status := d.handler.Write(x.interrupted, in, data)
		replyPart[fuse.WriteOut](x).Size = written
		x.setReply(status, unsafe.Sizeof(fuse.WriteOut{}))
	case opIoctl:
		in, input := split[fuse.IoctlIn](x.request)
		out := replyPart[fuse.IoctlOut](x)
		output := (*x.buffer)[outHeaderSize+unsafe.Sizeof(*out):][:in.OutSize]
		// All of it is sent, and the buffer may hold another user's data.
		clear(output)
		x.setReply(d.handler.Ioctl(x.interrupted, in, input, out, output), unsafe.Sizeof(*out)+uintptr(len(output)))
	case opFlush:
		in, _ := split[fuse.FlushIn](x.request)
		x.setReply(d.handler.Flush(x.interrupted, in), 0)
	case opRelease:
		in, _ := split[fuse.ReleaseIn](x.request)
		d.handler.Release(x.interrupted, in)
		x.setReply(fuse.OK, 0)
	}
}

// getXAttr replies with the value, or with its size if the request has no room for any.
func (d *dispatcher) getXAttr(x *exchange, in *fuse.GetXAttrIn, name string) {
	size, status := d.handler.GetXAttr(x.interrupted, &in.InHeader, name, (*x.buffer)[outHeaderSize:][:in.Size])
	if in.Size > 0 {
		x.setReply(status, uintptr(size))
		return
	}
	if status == fuse.ERANGE {
		status = fuse.OK
	}
	replyPart[fuse.GetXAttrOut](x).Size = size
	x.setReply(status, unsafe.Sizeof(fuse.GetXAttrOut{}))
}

// vectorResult is a fuse.ReadResult whose data is in several pieces.
type vectorResult interface {
	Slices() ([][]byte, fuse.Status)
}

// read makes a reply that points to the data where the handler has it.
func (d *dispatcher) read(x *exchange, in *fuse.ReadIn) {
	buffer := (*x.buffer)[maxFixedReply:][:in.Size]
	var data [][]byte
	var status fuse.Status
	x.result, status = d.handler.Read(x.interrupted, in, buffer)
	if vector, ok := x.result.(vectorResult); ok && status.Ok() {
		data, status = vector.Slices()
	} else if x.result != nil && status.Ok() {
		data = make([][]byte, 1)
		data[0], status = x.result.Bytes(buffer)
	}
	x.setReply(status, 0, data...)
}

// replyPart returns the zeroed struct that follows the reply's header.
func replyPart[T fuse.EntryOut | fuse.AttrOut | fuse.GetXAttrOut | fuse.CreateOut | fuse.OpenOut | fuse.WriteOut | fuse.IoctlOut](x *exchange) *T {
	var zero T
	part := (*T)(unsafe.Pointer(&(*x.buffer)[outHeaderSize]))
	*part = zero
	return part
}

// setReply makes a reply of a header, the given number of bytes that follow it in the buffer, and any data. A failure has only
// the header.
func (x *exchange) setReply(status fuse.Status, size uintptr, data ...[]byte) {
	if !status.Ok() {
		size, data = 0, nil
	}
	header := (*fuse.OutHeader)(unsafe.Pointer(&(*x.buffer)[0]))
	*header = fuse.OutHeader{Length: uint32(outHeaderSize + size), Status: -int32(status), Unique: x.request.header().Unique}
	x.reply = append(append(x.reply[:0], (*x.buffer)[:header.Length]), data...)
	for _, piece := range data {
		header.Length += uint32(len(piece))
	}
}

// send writes the reply, if there is one.
func (d *dispatcher) send(device int, x *exchange) {
	if len(x.reply) == 0 {
		return
	}
	var err error
	if len(x.reply) == 1 {
		_, err = unix.Write(device, x.reply[0])
	} else {
		_, err = unix.Writev(device, x.reply)
	}
	// ENOENT means that the kernel no longer waits for the reply, as after an unmount.
	if err != nil && !errors.Is(err, unix.ENOENT) {
		d.options.Logger.Printf("the kernel refused the reply to a request with opcode %d: %v", x.request.header().Opcode, err)
	}
}
