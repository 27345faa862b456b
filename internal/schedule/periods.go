package schedule

import "time"

// tier is one of a schedule's three counts.
type tier struct {
	key   string
	count int
	// period returns a number that is the same for all times in one hour, day or week.
	period func(time.Time) int64
}

// tiers lists the shortest period first.
func (s Schedule) tiers() [3]tier {
	return [3]tier{{"hourly", s.Hourly, hourOf}, {"daily", s.Daily, dayOf}, {"weekly", s.Weekly, weekOf}}
}

// hourOf returns the instant at which the hour began, so the hour that is repeated when summer time ends counts twice.
func hourOf(t time.Time) int64 { return t.Unix() - int64(60*t.Minute()+t.Second()) }

func dayOf(t time.Time) int64 { return int64(t.Year())*1000 + int64(t.YearDay()) }

func weekOf(t time.Time) int64 {
	year, week := t.ISOWeek()
	return int64(year)*100 + int64(week)
}

// IsDue reports whether now is outside the period of an earlier time, for the schedule's shortest period in now's time zone.
// It does not ask which of the two is later, so a clock that was once far ahead does not stop the schedule.
func (s Schedule) IsDue(earlier, now time.Time) bool {
	for _, t := range s.tiers() {
		if t.count > 0 {
			return t.period(earlier.In(now.Location())) != t.period(now)
		}
	}
	return false
}

// Keeps takes the times of the scheduled snapshots in the order in which they were made, and says for each whether to keep
// it. A schedule that is off keeps all.
//
// Each tier keeps the last snapshot of its latest periods. Only periods that have a snapshot count, and the present time
// plays no part. So neither a long idle time nor a jump of the clock makes snapshots expire.
func (s Schedule) Keeps(times []time.Time, zone *time.Location) []bool {
	keeps := make([]bool, len(times))
	for i := range keeps {
		keeps[i] = !s.IsOn()
	}
	for _, t := range s.tiers() {
		for i, kept := len(times)-1, 0; i >= 0 && kept < t.count; i-- {
			if i == len(times)-1 || t.period(times[i].In(zone)) != t.period(times[i+1].In(zone)) {
				keeps[i] = true
				kept++
			}
		}
	}
	return keeps
}
