package human

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestDurationsAreTakenAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"90s": 90 * time.Second, "10ms": 10 * time.Millisecond, "15 mins": 15 * time.Minute, "1h 30m": 90 * time.Minute,
		"1.5D": 36 * time.Hour, " 2 Weeks ": 14 * day, "3mo": 90 * day, "1 year 1 day": 366 * day, "0s": 0,
	} {
		got, err := ParseDuration(text)
		require.NoError(t, err)
		require.Equal(t, want, got, text)
	}
	for _, text := range []string{"", "7", "d", "-1d", "1d 2", "1 fortnight", "1ss", "1,5h", "300y", "200y200y"} {
		_, err := ParseDuration(text)
		require.ErrorContains(t, err, fmt.Sprintf("%q", text))
	}
}

func TestAnAgeIsNeverMistakenForMinutes(t *testing.T) {
	for _, text := range []string{"6m", "6M", "6 m ", "1y6m", "1m2d", "1 month 1m"} {
		_, err := ParseAge(text)
		require.ErrorContains(t, err, "minutes or months", text)
	}
	for _, text := range []string{"6min", "6mo", "6 months", "1h30m", "1 hour 30 m", "5ms"} {
		_, err := ParseAge(text)
		require.NoError(t, err, text)
	}
}

func FuzzParseDuration(f *testing.F) {
	f.Add("1.5 days 3µs")
	f.Fuzz(func(t *testing.T, text string) {
		if parsed, err := ParseDuration(text); err == nil {
			again, err := ParseDuration(parsed.String())
			require.NoError(t, err)
			require.Equal(t, parsed, again)
		}
	})
}
