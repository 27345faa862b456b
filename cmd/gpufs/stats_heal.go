package main

import (
	"fmt"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/text/human"
)

// healingStats is a part of the output of stats --json.
type healingStats struct {
	From          string `json:"from"`
	Problem       string `json:"problem"`
	FetchedBlocks int64  `json:"fetched_blocks"`
	HealedBlocks  int64  `json:"healed_blocks"`
	HealedBytes   int64  `json:"healed_bytes"`
	Failures      int64  `json:"failures"`
}

func healingOf(h api.Healing) healingStats {
	return healingStats{string(h.From), string(h.Problem), h.FetchedBlocks, h.HealedBlocks, h.HealedBytes, h.Failures}
}

func (h healingStats) print() {
	if h.From != "" {
		printRow("heals from", h.From)
	}
	if h.FetchedBlocks+h.Failures > 0 {
		printRow("healing", fmt.Sprintf("%s fetched, %d stored again, %s", human.Blocks(h.FetchedBlocks), h.HealedBlocks,
			human.Count(h.Failures, "failed attempt", "failed attempts")))
	}
	if h.Problem != "" {
		printRow("healing", h.Problem)
	}
}
