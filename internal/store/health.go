package store

import "github.com/gpufs/gpufs/internal/store/bucket"

// BucketHealth returns the counters of the store's bucket, if it is in one. It never waits.
func (o *Opened) BucketHealth() (health bucket.Health, ok bool) {
	if o.bucket == nil {
		return health, false
	}
	return o.bucket.Health(), true
}
