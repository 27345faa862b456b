package toapi

import (
	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/private"
)

// MasterKey converts the status of the master key. It returns nil for a plain store.
func MasterKey(s private.KeyStatus) *api.MasterKey {
	if s.Generation == 0 {
		return nil
	}
	return &api.MasterKey{
		Generation: uint32(s.Generation), Rotated: s.Ended, Rotating: s.Rotating, DoneBytes: s.DoneBytes, TotalBytes: s.TotalBytes,
		Waiting: api.Text(s.Waiting), Problem: ErrorText(s.Problem),
	}
}
