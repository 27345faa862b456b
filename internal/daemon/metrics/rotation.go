package metrics

import "github.com/gpufs/gpufs/internal/api"

// addMasterKey adds zeros for a plain store.
func (p *page) addMasterKey(k *api.MasterKey) {
	if k == nil {
		k = &api.MasterKey{}
	}
	var rotated int64
	if !k.Rotated.IsZero() {
		rotated = k.Rotated.Unix()
	}
	p.gauge("key_generation", "Number of the master key, which each rotation raises. It is 0 for a store that is not encrypted.", int64(k.Generation))
	p.flag("key_rotation_active", "1 while an older master key may still open something.", k.Rotating)
	p.flag("key_rotation_failing", "1 if the last attempt to finish the rotation has failed.", k.Problem != "")
	p.gauge("key_rotation_remaining_bytes", "Stored bytes that the rotation has yet to seal anew.", k.TotalBytes-k.DoneBytes)
	p.gauge("last_key_rotation_timestamp_seconds", "Unix time at which the last rotation ended. It is 0 before the first, and during one.", rotated)
}
