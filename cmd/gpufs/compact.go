package main

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/internal/text/human"
)

func compactCommand() *cobra.Command {
	return takesKey(&cobra.Command{
		Use:     "compact TARGET",
		Short:   "Free the space of overwritten and deleted data now",
		Long:    "Free the space of overwritten and deleted data now. A mount frees most of it by itself over time.\nTARGET is a path in a mount, or a store.",
		Example: "  gpufs compact /mnt/x",
		Args:    cobra.ExactArgs(1),
		RunE: func(c *cobra.Command, args []string) error {
			t, err := findTarget(c, args[0])
			if err != nil {
				return err
			}
			before, after, err := t.Compact(c.Context())
			if err != nil {
				return errors.Join(err, t.Loss())
			}
			fmt.Printf("The store took %s, and now takes %s for %s of compressed data.\n",
				human.Bytes(before.DiskBytes), human.Bytes(after.DiskBytes), human.Bytes(after.StoredBytes))
			return t.Loss()
		},
	})
}
