package human

import (
	"fmt"
	"math"
	"math/big"
	"regexp"
	"strings"
	"time"
)

const day = 24 * time.Hour

// durationUnits has each unit in the singular.
var durationUnits = map[string]time.Duration{
	"ns": time.Nanosecond, "us": time.Microsecond, "µs": time.Microsecond, "ms": time.Millisecond,
	"s": time.Second, "sec": time.Second, "second": time.Second,
	"m": time.Minute, "min": time.Minute, "minute": time.Minute,
	"h": time.Hour, "hr": time.Hour, "hour": time.Hour,
	"d": day, "day": day,
	"w": 7 * day, "wk": 7 * day, "week": 7 * day,
	"mo": 30 * day, "month": 30 * day,
	"y": 365 * day, "yr": 365 * day, "year": 365 * day,
}

var durationTerm = regexp.MustCompile(`^(\d+\.?\d*|\.\d+)\s*([a-zµ]+)\s*`)

// ParseDuration parses a length of time such as 90s, 1h30m, 1.5d or "2 weeks". A month is 30 days, and a year 365.
func ParseDuration(text string) (time.Duration, error) {
	total := new(big.Rat)
	for rest := strings.ToLower(strings.TrimSpace(text)); ; {
		term := durationTerm.FindStringSubmatch(rest)
		if term == nil {
			break
		}
		unit, known := durationUnits[term[2]]
		if !known && len(term[2]) > 2 {
			unit, known = durationUnits[strings.TrimSuffix(term[2], "s")]
		}
		value, isNumber := new(big.Rat).SetString(term[1])
		if !known || !isNumber {
			break
		}
		total.Add(total, value.Mul(value, big.NewRat(int64(unit), 1)))
		if total.Cmp(big.NewRat(math.MaxInt64, 1)) > 0 {
			return 0, fmt.Errorf("%q is too long a time; use at most 290 years", text)
		}
		if rest = rest[len(term[0]):]; rest == "" {
			return time.Duration(new(big.Int).Quo(total.Num(), total.Denom()).Int64()), nil
		}
	}
	return 0, fmt.Errorf("%q is not a time; use one such as 30s, 15m, 2h, 7d or 4w", text)
}

var bareM, hoursAndMinutes = regexp.MustCompile(`(?i)[\d.\s]m($|[^a-z])`), regexp.MustCompile(`(?i)[\d.\s]h[a-z]*\s*[\d.]+\s*m($|[^a-z])`)

// ParseAge is ParseDuration for an age beyond which data is deleted. It refuses the unit m unless that follows hours, because
// several backup programs take 6m for six months.
func ParseAge(text string) (time.Duration, error) {
	age, err := ParseDuration(text)
	if err == nil && bareM.MatchString(hoursAndMinutes.ReplaceAllString(text, "")) {
		return 0, fmt.Errorf("%q could mean minutes or months; write min or mo", text)
	}
	return age, err
}
