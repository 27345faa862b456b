// Package parallel spreads a loop over the cores.
package parallel

import (
	"runtime"
	"sync"
	"sync/atomic"
)

// For calls work with each number below count. It wakes another core for each grain of them, and works along.
func For(count, grain int, work func(i int)) {
	var next atomic.Int64
	drain := func() {
		for i := next.Add(1) - 1; i < int64(count); i = next.Add(1) - 1 {
			work(int(i))
		}
	}
	var helpers sync.WaitGroup
	for range min(runtime.GOMAXPROCS(0), runtime.NumCPU(), count/grain) - 1 {
		helpers.Go(drain)
	}
	drain()
	helpers.Wait()
}
