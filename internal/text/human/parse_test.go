package human

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestSizesAndCountsAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string]int64{
		"0": 0, "010": 10, "4096": 4096, "12 bytes": 12, "64k": 64 << 10, "1.5G": 3 << 29, "10GB": 10 << 30, " 1 GiB ": 1 << 30, "2Gi": 2 << 30,
		".5t": 1 << 39, "1.M": 1 << 20, "1,024M": 1 << 30, "0.3k": 307, "1024P": 1 << 60,
	} {
		got, err := ParseBytes(text)
		require.NoError(t, err)
		require.Equal(t, want, got, text)
	}
	for text, want := range map[string]int64{"7": 7, "100k": 100_000, "1.1M": 1_100_000, "1,000,000": 1e6, "20_000": 20_000, "2 K": 2000} {
		got, err := ParseCount(text)
		require.NoError(t, err)
		require.Equal(t, want, got, text)
	}
	for _, text := range []string{"", "G", "-1G", "1,5G", "1e9", "0x10", "10%", "1GG", "1ib", "1.2.3", "1025P", "1/2", "inf"} {
		_, err := ParseBytes(text)
		require.ErrorContains(t, err, strconv.Quote(text)+" is not a size")
	}
	for _, text := range []string{"", "1.5", "-3", "10GB", "1,00", "many", "99999999999999999999"} {
		_, err := ParseCount(text)
		require.ErrorContains(t, err, strconv.Quote(text)+" is not a count")
	}
}

func FuzzQuantities(f *testing.F) {
	f.Add("1.5 GiB")
	f.Add("100,000")
	f.Fuzz(func(t *testing.T, text string) {
		for _, parse := range []func(string) (int64, error){ParseBytes, ParseCount} {
			if n, err := parse(text); err == nil {
				again, err := parse(strconv.FormatInt(n, 10))
				require.NoError(t, err)
				require.Equal(t, n, again)
			}
		}
	})
}
