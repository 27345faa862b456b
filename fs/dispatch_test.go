package fs

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"log/slog"
	"slices"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
	"github.com/stretchr/testify/require"
)

// recordingFilesystem notes the arguments of each common request, and answers with something that it derives from them.
type recordingFilesystem struct {
	fuse.RawFileSystem
	call string
	data []byte
}

// note returns a status that depends on the request, so that failures are compared too.
func (r *recordingFilesystem) note(header *fuse.InHeader, call string) fuse.Status {
	r.call = call
	return []fuse.Status{fuse.OK, fuse.OK, fuse.ERANGE, fuse.EIO}[header.Pid%4]
}

func (r *recordingFilesystem) Lookup(_ <-chan struct{}, in *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	out.Generation = in.NodeId
	return r.note(in, fmt.Sprintf("Lookup %#v %q", *in, name))
}

func (r *recordingFilesystem) Forget(node, lookups uint64) {
	r.call = fmt.Sprint("Forget ", node, lookups)
}

func (r *recordingFilesystem) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	out.Ino = in.NodeId
	return r.note(&in.InHeader, fmt.Sprintf("GetAttr %#v", *in))
}

func (r *recordingFilesystem) SetAttr(_ <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	out.Size = in.Size
	return r.note(&in.InHeader, fmt.Sprintf("SetAttr %#v", *in))
}

func (r *recordingFilesystem) GetXAttr(_ <-chan struct{}, in *fuse.InHeader, name string, buffer []byte) (uint32, fuse.Status) {
	status := r.note(in, fmt.Sprintf("GetXAttr %#v %q %d", *in, name, len(buffer)))
	if copy(buffer, name) < len(name) {
		status = fuse.ERANGE
	}
	return uint32(len(name)), status
}

func (r *recordingFilesystem) Create(_ <-chan struct{}, in *fuse.CreateIn, name string, out *fuse.CreateOut) fuse.Status {
	out.Mode, out.OpenFlags = in.Mode, in.Flags
	return r.note(&in.InHeader, fmt.Sprintf("Create %#v %q", *in, name))
}

func (r *recordingFilesystem) Unlink(_ <-chan struct{}, in *fuse.InHeader, name string) fuse.Status {
	return r.note(in, fmt.Sprintf("Unlink %#v %q", *in, name))
}

func (r *recordingFilesystem) Open(_ <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	out.OpenFlags = in.Flags
	return r.note(&in.InHeader, fmt.Sprintf("Open %#v", *in))
}

func (r *recordingFilesystem) Read(_ <-chan struct{}, in *fuse.ReadIn, buffer []byte) (fuse.ReadResult, fuse.Status) {
	if status := r.note(&in.InHeader, fmt.Sprintf("Read %#v %d", *in, len(buffer))); !status.Ok() {
		return nil, status
	}
	r.data = bytes.Repeat([]byte{7}, int(in.Size/2))
	if in.Pid%4 == 0 {
		return fuse.ReadResultVector([][]byte{r.data, r.data}), fuse.OK
	}
	return fuse.ReadResultData(r.data), fuse.OK
}

func (r *recordingFilesystem) Write(_ <-chan struct{}, in *fuse.WriteIn, data []byte) (uint32, fuse.Status) {
	return uint32(len(data)), r.note(&in.InHeader, fmt.Sprintf("Write %#v %q", *in, data))
}

func (r *recordingFilesystem) Ioctl(_ <-chan struct{}, in *fuse.IoctlIn, input []byte, out *fuse.IoctlOut, output []byte) fuse.Status {
	out.Result = int32(copy(output, input))
	return r.note(&in.InHeader, fmt.Sprintf("Ioctl %#v %q %d", *in, input, len(output)))
}

func (r *recordingFilesystem) Flush(_ <-chan struct{}, in *fuse.FlushIn) fuse.Status {
	return r.note(&in.InHeader, fmt.Sprintf("Flush %#v", *in))
}

func (r *recordingFilesystem) Release(_ <-chan struct{}, in *fuse.ReleaseIn) {
	r.call = fmt.Sprintf("Release %#v", *in)
}

func newRecordingDispatcher(t require.TestingT) (*dispatcher, *recordingFilesystem) {
	handler := &recordingFilesystem{RawFileSystem: fuse.NewDefaultRawFileSystem()}
	init := &fuse.InitIn{InHeader: fuse.InHeader{Opcode: opInit}, Major: 7, Minor: 31}
	d, err := newDispatcher(handler, Options{Log: slog.New(slog.DiscardHandler)}.fuseOptions(false), init)
	require.NoError(t, err)
	return d, handler
}

// newMessage returns a request with a header and a body.
func newMessage(t require.TestingT, header fuse.InHeader, body []byte) message {
	m, err := binary.Append(make([]byte, 0, 64+len(body)), binary.NativeEndian, header)
	require.NoError(t, err)
	return append(m, body...)
}

func FuzzCommonRequestsAreDecodedAsByGoFUSE(f *testing.F) {
	// This is a size of 40 wherever a request has one, and then a name.
	body := append(bytes.Repeat([]byte{40, 0, 0, 0}, 24), "name\x00"...)
	for opcode, fixed := range commonRequests {
		for thread := range uint32(4) {
			if fixed > 0 {
				f.Add(uint8(opcode), thread, body)
				f.Add(uint8(opcode), thread, append(make([]byte, fixed-commonRequests[opLookup]), "name\x00"...))
				f.Add(uint8(opcode), thread, []byte("a\x00"))
			}
		}
	}
	d, handler := newRecordingDispatcher(f)
	f.Fuzz(func(t *testing.T, opcode uint8, thread uint32, body []byte) {
		m := newMessage(t, fuse.InHeader{Opcode: uint32(opcode), Unique: 8, NodeId: fuse.FUSE_ROOT_ID, Caller: fuse.Caller{Pid: thread}}, body)
		if m.kind().unique != 8 {
			t.Fatal("the request has lost its id")
		}
		if !m.isCommon() || m.wantedBytes() > maxRequestSize {
			return
		}
		want := make([]byte, maxFixedReply+m.wantedBytes())
		length, status := d.protocol.HandleRequest([][]byte{slices.Clone(m)}, [][]byte{want})
		require.Equal(t, fuse.OK, status)
		wantedCall := handler.call

		handler.call = ""
		x := &exchange{request: m, isCommon: true}
		d.dispatch(x)
		defer d.release(x)
		require.Equal(t, wantedCall, handler.call)
		require.Equal(t, string(want[:length]), string(bytes.Join(x.reply, nil)))
		// The next reply must not depend on what this one has left in the buffer.
		copy(*x.buffer, bytes.Repeat([]byte{0xFF}, len(*x.buffer)))
	})
}

func TestTheDataOfAReadIsNotCopied(t *testing.T) {
	d, handler := newRecordingDispatcher(t)
	in, err := binary.Append(nil, binary.NativeEndian, fuse.ReadIn{InHeader: fuse.InHeader{Opcode: opRead}, Size: 8192})
	require.NoError(t, err)
	x := &exchange{request: in, isCommon: message(in).isCommon()}
	d.dispatch(x)
	require.Len(t, x.reply, 3)
	require.Same(t, &handler.data[0], &x.reply[1][0])
}
