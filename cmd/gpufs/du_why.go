package main

import (
	"fmt"

	"github.com/gpufs/gpufs/internal/cli/du"
	"github.com/gpufs/gpufs/internal/text/human"
)

// causeResult is an element of "why" in the output of --json. Its keys are never removed or renamed.
type causeResult struct {
	Cause       string `json:"cause"`
	Additional  bool   `json:"additional"`
	StoredBytes int64  `json:"stored_bytes"`
	SavingBytes int64  `json:"saving_bytes"`
	Description string `json:"description"`
	Command     string `json:"command"`
}

func causeResults(findings []du.Finding) (results []causeResult) {
	for _, f := range findings {
		results = append(results, causeResult{string(f.Cause), f.Cause.IsAdditional(), f.StoredBytes, f.SavingBytes, f.Description, f.Command})
	}
	return results
}

// printWhy prints nothing for a tree that has not been explained.
func (u treeUsage) printWhy() {
	if len(u.Why) == 0 && len(u.Notes) == 0 {
		return
	}
	fmt.Printf("\n%s takes %s.\n", human.Escape(u.Path), human.Bytes(u.StoredBytes))
	for i, c := range u.Why {
		switch {
		case c.Additional && (i == 0 || !u.Why[i-1].Additional):
			fmt.Printf("%10s %10s  %s\n", "CONCERNS", "CAN SAVE", "WHAT ELSE HELPS")
		case i == 0:
			fmt.Printf("%10s %10s  %s\n", "STORED", "CAN SAVE", "WHY")
		}
		saving := "-"
		if c.SavingBytes > 0 {
			saving = human.Bytes(c.SavingBytes)
		}
		fmt.Printf("%10s %10s  %s\n", human.Bytes(c.StoredBytes), saving, human.Escape(c.Description))
		if c.Command != "" {
			fmt.Printf("%25s%s\n", "", c.Command)
		}
	}
	for _, note := range u.Notes {
		fmt.Println(human.Escape(note))
	}
}
