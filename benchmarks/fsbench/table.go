package main

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

// table gathers each figure's values over the rounds.
type table struct {
	figures, peers []string
	values         map[[2]string][]float64
}

func (t *table) add(figure, peer string, value float64) {
	if t.values == nil {
		t.values = map[[2]string][]float64{}
	}
	if !slices.Contains(t.figures, figure) {
		t.figures = append(t.figures, figure)
	}
	if !slices.Contains(t.peers, peer) {
		t.peers = append(t.peers, peer)
	}
	t.values[[2]string{figure, peer}] = append(t.values[[2]string{figure, peer}], value)
}

func (t *table) print(workloadName string) {
	for _, figure := range t.figures {
		for _, peer := range t.peers {
			if values := t.values[[2]string{figure, peer}]; values != nil {
				fmt.Printf("%s | %-44s | %-19s | %10.3f | %.3g | %s\n", workloadName, figure, peer, median(values), values, t.relative(figure, peer))
			}
		}
	}
}

// comparedWith returns the forms of gpufs whose medians are divided by a peer's.
func comparedWith(peer string) []string {
	switch {
	case peer == gpufs:
		return []string{encrypted}
	case peer == gpufsCPU:
		return []string{encryptedCPU}
	case peer == gocryptfs:
		return []string{encrypted, encryptedCPU}
	case strings.HasPrefix(peer, gpufs):
		return nil
	}
	return []string{gpufs, gpufsDirect}
}

// relative returns those ratios, for the forms that were measured.
func (t *table) relative(figure, peer string) string {
	var ratios []string
	for _, ours := range comparedWith(peer) {
		if values := t.values[[2]string{figure, ours}]; values != nil {
			ratios = append(ratios, fmt.Sprintf("%s %.2fx", ours, median(values)/median(t.values[[2]string{figure, peer}])))
		}
	}
	return strings.Join(ratios, ", ")
}

// median returns the middle value, or the mean of the two middle values.
func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

func quantile(values []time.Duration, fraction float64) time.Duration {
	return slices.Sorted(slices.Values(values))[int(fraction*float64(len(values)))]
}
