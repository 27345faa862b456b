package blockstore

// appender stands for the payloads of one append, or for some of them.
type appender struct {
	// sizes has the bytes that each payload takes in a segment.
	sizes []int64
	// first is the position of the first payload in the whole append.
	first int
	write func(file File, first, end int, offset int64) error
}

func (a appender) slice(from, to int) appender {
	return appender{a.sizes[from:to], a.first + from, a.write}
}

func (a appender) after(count int) appender { return a.slice(count, len(a.sizes)) }

// writeTo writes the first payloads.
func (a appender) writeTo(file File, count int, offset int64) error {
	return a.write(file, a.first, a.first+count, offset)
}

func (a appender) totalSize() (total int64) {
	for _, size := range a.sizes {
		total += size
	}
	return total
}
