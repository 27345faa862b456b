package blocks

import (
	"slices"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/internal/sys/parallel"
)

// AppendBatch is Append for a batch of writeback. One connection to a remote store is much slower than the link, so it may upload
// the payloads as several segments at once. Every segment costs requests, so only the last batch that a commit waits for (isAwaited)
// is split finely. Any other large batch is halved, because its upload would otherwise end well after that of the last batch.
func (s *Store) AppendBatch(payloads []Payload, priority blockstore.Priority, isAwaited bool) ([]blockstore.Place, error) {
	minShareBytes, maxShares := 4<<20, 2
	if isAwaited {
		// Sending less than this takes no longer than starting a request.
		minShareBytes, maxShares = 2<<20, 4
	}
	total := 0
	for i := range payloads {
		total += len(payloads[i].Bytes)
	}
	count := min(total/minShareBytes, maxShares)
	if !s.backing.Remote || count < 2 {
		return s.Append(payloads, priority)
	}
	shares := slices.Collect(slices.Chunk(payloads, (len(payloads)+count-1)/count))
	places := make([][]blockstore.Place, len(shares))
	err := parallel.Wait(len(shares), len(shares), func(i int) (err error) {
		places[i], err = s.Append(shares[i], priority)
		return err
	})
	if err != nil {
		s.Unpin(slices.Concat(places...))
		return nil, err
	}
	return slices.Concat(places...), nil
}
