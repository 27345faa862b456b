package main

import (
	"fmt"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/text/human"
	"github.com/gpufs/gpufs/internal/text/usage"
)

func deltaCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "delta PATH…",
		Short: "Store files as differences from similar ones",
		Long: "Find related safetensors, torch.save and .distcp files under the paths, such as the checkpoints of a run or a model\n" +
			"and its fine-tunes. Store the newer ones as differences from the older ones, wherever that is smaller.\n" +
			"With --base, use that one file as the base. The files may then have any format.\n" +
			"The files stay ordinary files: changing or deleting a base never changes another file.\n" +
			"Only files with codec=zstd and filter=auto get deltas. Symbolic links under the paths are not followed.\n" +
			"The command can be interrupted; the next run skips what is done.",
		Example: "  gpufs delta /mnt/x/checkpoints\n  gpufs delta /mnt/x/tuned.gguf --base /mnt/x/original.gguf",
	}
	basePath := command.Flags().String("base", "", "use `FILE` as the base, instead of looking for bases")
	command.PreRunE = func(*cobra.Command, []string) error {
		if command.Flags().Changed("base") && *basePath == "" {
			return usage.Errorf("--base is empty; name a file, or leave it out")
		}
		return nil
	}
	onlyTheBase := false
	argsFor := func(trees *target.Trees) (api.DeltaArgs, error) {
		args := api.DeltaArgs{Inodes: trees.Args.Inodes, Proofs: trees.Args.Proofs}
		if err := trees.RequireFeature(command.Context(), features.Deltas); err != nil || *basePath == "" {
			return args, err
		}
		base, proof, err := trees.FindBase(*basePath)
		args.Base, args.BaseProof = uint64(base), proof
		onlyTheBase = !slices.ContainsFunc(args.Inodes, func(ino uint64) bool { return ino != args.Base })
		return args, err
	}
	return rewrite[api.DeltaArgs]{
		command: api.Delta, argsFor: argsFor, barLabel: "making deltas", pastTense: "Rewrote",
		explain: func(result rewriteResult) []string { return explainDelta(result, *basePath, onlyTheBase) },
	}.complete(command)
}

// explainDelta says why files have not become deltas.
func explainDelta(result rewriteResult, basePath string, onlyTheBase bool) (lines []string) {
	if basePath != "" && result.Changed == 0 {
		if onlyTheBase {
			return []string{"A file cannot be its own base. Name another file with --base."}
		}
		if info, err := os.Stat(basePath); err == nil && info.Size() == 0 {
			return []string{"The base is empty, so nothing can gain from it."}
		}
	}
	if result.Excluded > 0 {
		lines = append(lines, fmt.Sprintf("%s left out, because deltas need codec=zstd and filter=auto. gpufs set shows and changes the setting.",
			human.Count(result.Excluded, "file was", "files were")))
	}
	if result.Serving > 0 {
		lines = append(lines, fmt.Sprintf("%s for other deltas already, and a base does not become a delta itself.",
			human.Count(result.Serving, "file serves as a base", "files serve as bases")))
	}
	switch {
	case result.Changed > 0 || result.Held > 0 || len(lines) > 0:
		return lines
	case basePath != "":
		return []string{"Nothing more gains from this base. The files are too different from it, or have as good a base already."}
	}
	return []string{"Nothing more gains from a base. A base must be named with --base, or be an older file of tensors under these paths. " +
		"Symbolic links are not followed."}
}
