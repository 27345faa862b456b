package human

import (
	"fmt"
	"math/big"
	"regexp"
	"strings"
)

// maxQuantity leaves room to add a few sizes or counts without an overflow.
const maxQuantity = 1 << 60

// A number may have its thousands set apart by commas or underscores. A decimal comma, as in 1,5, does not match.
const numberPattern = `(\d{1,3}(?:[,_]\d{3})+|\d+\.?\d*|\.\d+)\s*`

var (
	sizePattern  = regexp.MustCompile(`^` + numberPattern + `(?:([kmgtp])i?)?(?:b|bytes?)?$`)
	countPattern = regexp.MustCompile(`^` + numberPattern + `([kmg])?$`)
)

// ParseBytes parses a size such as 4096, 64k, 1.5G, 10GB or "1 GiB". All units are powers of 1024.
func ParseBytes(text string) (int64, error) {
	if size := parseQuantity(text, sizePattern, 1024); size != nil {
		return new(big.Int).Quo(size.Num(), size.Denom()).Int64(), nil
	}
	return 0, fmt.Errorf("%q is not a size; use one such as 64K, 512M or 2G", text)
}

// ParseCount parses a whole number such as 5000, 100,000, 100k or 1.5M. Its units are powers of 1000.
func ParseCount(text string) (int64, error) {
	if count := parseQuantity(text, countPattern, 1000); count != nil && count.IsInt() {
		return count.Num().Int64(), nil
	}
	return 0, fmt.Errorf("%q is not a count; use one such as 5000, 100k or 2M", text)
}

// parseQuantity returns nil if the text does not match, or if its value is too large. It calculates exactly, so that 1.1M is
// a whole number.
func parseQuantity(text string, pattern *regexp.Regexp, base int64) *big.Rat {
	match := pattern.FindStringSubmatch(strings.ToLower(strings.TrimSpace(text)))
	if match == nil {
		return nil
	}
	value, ok := new(big.Rat).SetString(strings.NewReplacer(",", "", "_", "").Replace(match[1]))
	if !ok {
		return nil
	}
	for range strings.Index(" kmgtp", match[2]) {
		value.Mul(value, big.NewRat(base, 1))
	}
	if value.Cmp(big.NewRat(maxQuantity, 1)) > 0 {
		return nil
	}
	return value
}
