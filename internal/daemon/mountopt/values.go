package mountopt

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/text/human"
	"github.com/gpufs/gpufs/internal/text/spelling"
)

// The parsers in this file take a value in lower case, and store the result through their first argument.

func parseChoice[T ~string](to *T, value string, choices ...T) error {
	words := make([]string, len(choices))
	for i, choice := range choices {
		words[i] = string(choice)
	}
	if !slices.Contains(words, value) {
		return errors.New(spelling.Advice(value, words...))
	}
	*to = T(value)
	return nil
}

// parseSwitch accepts all the usual words for true and false. Its error suggests the two that the manual gives.
func parseSwitch(to *bool, value, trueWord, falseWord string) error {
	switch value {
	case "on", "yes", "true", "1":
		*to = true
	case "off", "no", "false", "0":
		*to = false
	default:
		return errors.New(spelling.Advice(value, trueWord, falseWord))
	}
	return nil
}

func parseNumber(to *int, value string) error {
	n, err := strconv.ParseUint(value, 10, 31)
	if err != nil {
		return fmt.Errorf("%q is not a number; use one such as 1", value)
	}
	*to = int(n)
	return nil
}

func parseSize(to *int, value string, minBytes int) error {
	size, err := human.ParseBytes(value)
	if err != nil {
		return err
	}
	if int(size) < minBytes {
		return fmt.Errorf("that is too little; use %dM or more", minBytes>>20)
	}
	*to = int(size)
	return nil
}

// ParseMaxSize parses a value of max_size= in lower case.
func ParseMaxSize(value string) (int64, error) {
	var bytes int
	err := parseSize(&bytes, value, store.MinMaxSize)
	return int64(bytes), err
}

// parseDuration takes a number without a unit as seconds.
func parseDuration(to *time.Duration, value string, minDuration time.Duration) error {
	if strings.Trim(value, "0123456789.") == "" {
		value += "s"
	}
	duration, err := human.ParseDuration(strings.TrimPrefix(strings.ReplaceAll(value, " ", ""), "+"))
	if err != nil {
		return errors.New("that is not a time; use one such as 30s, 15m or 2h")
	}
	if duration < minDuration {
		return fmt.Errorf("that is too short; use %v or more", minDuration)
	}
	*to = duration
	return nil
}

// parseInterval takes off as zero. It demands a unit, because the value is usually days, and not seconds as in other options.
func parseInterval(to *time.Duration, value string) error {
	if slices.Contains([]string{"off", "no", "none", "never", "0"}, value) {
		*to = 0
		return nil
	}
	interval, err := human.ParseAge(value)
	if err != nil {
		return err
	}
	if interval < time.Second {
		return errors.New("that is too short; use a time such as 30d, or off")
	}
	*to = interval
	return nil
}

// parseAddress takes a missing host as loopback, so that nobody listens on all interfaces by accident.
func parseAddress(to *string, value string) error {
	if value == "off" {
		*to = ""
		return nil
	}
	if !strings.Contains(value, ":") {
		value = ":" + value
	}
	host, port, err := net.SplitHostPort(value)
	if _, portErr := strconv.ParseUint(port, 10, 16); err != nil || portErr != nil {
		return errors.New("use a port such as 9747, or an address such as 0.0.0.0:9747")
	}
	*to = net.JoinHostPort(cmp.Or(host, "127.0.0.1"), port)
	return nil
}
