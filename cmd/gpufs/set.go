package main

import (
	"fmt"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/cli/setting"
	"github.com/gpufs/gpufs/internal/control/inquiry"
	"github.com/gpufs/gpufs/internal/policy"
	"github.com/gpufs/gpufs/internal/text/human"
)

func setCommand() *cobra.Command {
	var asJSON bool
	command := &cobra.Command{
		Use:   "set PATH [KEY=VALUE…]",
		Short: "Show or set how a file or tree is compressed, or cap the store",
		Long: "Show or set codec=zstd|lz4|deflate|none, level=1..9 and filter=auto|none. KEY= with no value unsets a key.\n" +
			"A value applies to PATH, and to everything under it that has no value of its own for that key.\n" +
			"It affects only data that is written from now on; gpufs recompress applies it to existing data.\n\n" +
			"delta=auto stores checkpoints as differences from similar ones, and dedup=auto shares equal blocks. Both are off by\n" +
			"default. They work in the background, also on existing files, and gpufs stats shows how many files are pending.\n\n" +
			"max_size=SIZE caps the whole store, at once and for every later mount, and max_size=none removes the cap.\n" +
			"PATH must then be the mountpoint or the store. Only root and the mount's owner may set it, and gpufs stats shows it.",
		Example: "  gpufs set /mnt/x/archive level=9\n  gpufs set /mnt/x/videos codec=none\n  gpufs set /mnt/x/videos codec=\n" +
			"  gpufs set /mnt/x/runs delta=auto\n  gpufs set /mnt/x/envs dedup=auto\n  gpufs set /mnt/x max_size=500G",
		Args: cobra.MinimumNArgs(1),
		RunE: func(c *cobra.Command, args []string) error {
			bytes, isCap, err := setting.ParseMaxSize(args[1:])
			if err != nil {
				return err
			}
			if isCap {
				return setMaxSize(c, args[0], bytes, asJSON)
			}
			choices, err := setting.Parse(args[1:])
			if err != nil {
				return err
			}
			inEffect, err := setting.Apply(args[0], choices)
			if err != nil {
				return err
			}
			if asJSON {
				return printJSON(inEffect)
			}
			origins := map[string]string{"here": "set here", "inherited": "inherited", "mount": "from the mount", "default": "the default"}
			for _, key := range policy.AllKeys() {
				// An older daemon does not know every key.
				if choice, known := inEffect[key]; known {
					fmt.Printf("%-14s (%s)\n", key+"="+choice.Value, origins[choice.From])
				}
			}
			return nil
		},
	}
	jsonFlag(command, &asJSON)
	return takesKey(command)
}

func setMaxSize(c *cobra.Command, name string, bytes int64, asJSON bool) error {
	caps, err := setting.SetMaxSize(c.Context(), name, keyOf(c), bytes)
	if err != nil {
		return err
	}
	if !asJSON {
		fmt.Printf("%s is %s\n", setting.MaxSizeKey, describeMaxSize(caps))
		return nil
	}
	choice := inquiry.Choice{Value: strconv.FormatInt(caps.InEffect(), 10), From: "store"}
	if caps.InEffect() == 0 {
		choice = inquiry.Choice{Value: "none", From: "default"}
	} else if caps.InEffect() != caps.Stored {
		choice.From = "mount"
	}
	return printJSON(map[string]inquiry.Choice{setting.MaxSizeKey: choice})
}

func describeMaxSize(caps api.MaxSize) string {
	switch {
	case caps.InEffect() == 0:
		return "none"
	case caps.InEffect() == caps.Stored:
		return human.Bytes(caps.Stored) + ", stored with the store"
	case caps.Stored == 0:
		return human.Bytes(caps.Option) + ", from the mount option"
	}
	return fmt.Sprintf("%s, from the mount option; without that, %s", human.Bytes(caps.Option), human.Bytes(caps.Stored))
}
