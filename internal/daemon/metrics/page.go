package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/gpufs/gpufs/internal/api"
)

// page collects the metrics of one scrape.
type page []prometheus.Metric

func (p *page) add(kind prometheus.ValueType, name, help string, value float64, labels prometheus.Labels) {
	*p = append(*p, prometheus.MustNewConstMetric(prometheus.NewDesc("gpufs_"+name, help, nil, labels), kind, value))
}

func (p *page) gauge(name, help string, value int64) {
	p.add(prometheus.GaugeValue, name, help, float64(value), nil)
}

func (p *page) flag(name, help string, set bool) { p.gauge(name, help, map[bool]int64{true: 1}[set]) }

func (p *page) counter(name, help string, value int64) {
	p.add(prometheus.CounterValue, name, help, float64(value), nil)
}

// byLabel adds one series for each value of a label.
func (p *page) byLabel(kind prometheus.ValueType, name, help, label string, values map[string]int64) {
	for key, value := range values {
		p.add(kind, name, help, float64(value), prometheus.Labels{label: key})
	}
}

func (p *page) histogram(name, help string, h api.Histogram, labels prometheus.Labels) {
	buckets := map[float64]uint64{}
	for _, b := range h.Buckets {
		buckets[b.Bound.Seconds()] = uint64(b.Count)
	}
	*p = append(*p, prometheus.MustNewConstHistogram(prometheus.NewDesc("gpufs_"+name, help, nil, labels), uint64(h.Count), h.Sum.Seconds(), buckets))
}
