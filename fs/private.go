package fs

import (
	"os"

	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/volume"
)

// privateServer carries the methods that are not part of the public API. Package private documents them.
type privateServer struct{ *Server }

func init() {
	private.ServerOf = func(s private.PublicServer) private.Server { return privateServer{s.(*Server)} }
	private.Adopt = func(v interface{ Freeze() error }, files []*os.File, options any) (private.Server, error) {
		s, err := adopt(v.(*volume.Volume), files, options.(Options), featuresOf)
		if err != nil {
			return nil, err
		}
		return privateServer{s}, nil
	}
}
