package index

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAPageHasEachSealOnceForARunOfBlocks(t *testing.T) {
	var plain, sealed, decoded blockPage
	for i := range plain {
		plain[i] = Block{Segment: 3, Offset: int64(i) * 100, StoredSize: 100, PlainSize: 200, References: 1}
		sealed[i] = plain[i]
		sealed[i].Seal = Seal{Generation: uint32(1 + i/32), Salt: [16]byte{15: byte(i / 16)}}
		sealed[i].Offset = int64(i) * sealed[i].Extent()
	}
	const runs, bytesPerSeal = 4, 18
	value := sealed.encode()
	require.Len(t, value, len(plain.encode())+runs*bytesPerSeal)
	require.NoError(t, decoded.decode(change{"b", value}))
	require.Equal(t, sealed, decoded)
	for length := range len(value) {
		require.ErrorIs(t, decoded.decode(change{"b", value[:length]}), ErrDamaged)
	}

	withoutKey := blockPage{{StoredSize: 1, PlainSize: 1, References: 1, Seal: Seal{Salt: [16]byte{1}}}}
	require.ErrorIs(t, decoded.decode(change{"b", withoutKey.encode()}), ErrDamaged)
}
