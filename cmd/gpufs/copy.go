package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/internal/bucket"
	"github.com/gpufs/gpufs/internal/mounttable"
	"github.com/gpufs/gpufs/volume"
)

// copyResult is the output of --json. Its keys are never removed or renamed.
type copyResult struct {
	BlocksCopied  int64 `json:"blocks_copied"`
	BytesCopied   int64 `json:"bytes_copied"`
	BlocksDamaged int64 `json:"blocks_damaged"`
	Inodes        int64 `json:"inodes"`
	Snapshots     int   `json:"snapshots"`
	StoredBytes   int64 `json:"stored_bytes"`
}

func copyCommand() *cobra.Command {
	var asJSON bool
	command := &cobra.Command{
		Use:   "copy SRC DST",
		Short: "Copy one store to another, incrementally",
		Long: "Make the store DST equal to SRC, with its snapshots, copying only the blocks that DST lacks, as they are.\n" +
			"Each is a folder or s3://bucket/prefix. SRC may be mounted, and may be named by its mountpoint.\n" +
			"DST must be missing, empty, or an earlier copy that has not been changed since. It changes in one step at the\n" +
			"end, and a copy that is cut short goes on where it was.",
		Example: "  gpufs copy /mnt/x s3://backups/node7\n  gpufs copy s3://backups/node7 /data/store",
		Args:    cobra.ExactArgs(2),
		RunE: func(_ *cobra.Command, args []string) error {
			from, err := findTarget(args[0])
			if err != nil {
				return err
			}
			to, err := checkCopyTarget(from, args[0], args[1])
			if err != nil {
				return err
			}
			var c volume.Copied
			err = from.withSteadyVolume(func(source *volume.Volume, blockSize int) (err error) {
				c, err = copyInto(to, source, blockSize)
				return err
			})
			if errors.Is(err, volume.ErrNotItsCopy) {
				return fmt.Errorf("%s is left as it is, since %w; copy to a new folder or prefix", to, err)
			} else if err != nil {
				return err
			}
			return reportCopy(c, from.store, asJSON)
		},
	}
	jsonFlag(command, &asJSON)
	return command
}

func checkCopyTarget(from target, source, name string) (string, error) {
	to, err := resolveStore(name)
	if err != nil {
		return "", err
	}
	if path, _ := resolveStore(source); from.daemon != nil && path != from.store && path != from.daemon.Status.Mountpoint {
		return "", fmt.Errorf("only a whole store can be copied, and %s is part of one; name %s", source, from.daemon.Status.Mountpoint)
	}
	if to == from.store || !bucket.IsURL(to) && liesIn(to, from.store) {
		return "", fmt.Errorf("%s is the source, or inside it; name another place", to)
	} else if bucket.IsURL(to) {
		return to, nil
	}
	if m, mounted, _ := mounttable.Holding(to); mounted {
		return "", fmt.Errorf("%s is in a mount, and no store; unmount it and name %s, or name a new folder", to, m.Source)
	}
	return to, nil
}

// withSteadyVolume lends a volume that stays at one commit, even if its store is mounted.
func (t target) withSteadyVolume(use func(v *volume.Volume, blockSize int) error) error {
	open := func(s *store, options volume.Options) error {
		return t.lendVolume(s, options, func(v *volume.Volume) error { return use(v, s.Superblock.BlockSize) })
	}
	if t.daemon == nil || t.daemon.Status.ReadOnly {
		return t.withStore(false, open)
	}
	hold, err := t.daemon.Hold()
	if err != nil {
		return err
	}
	defer hold.Close()
	if bucket.IsURL(t.store) {
		return t.withStore(false, open)
	}

	// The daemon has the index file, so this process makes its own from the log.
	s, err := inFolder(blockstore.PeekFolder(t.store))
	if err != nil {
		return err
	}
	scratch, err := os.MkdirTemp(cmp.Or(os.Getenv("TMPDIR"), "/var/tmp"), "gpufs-copy")
	if err != nil {
		return errors.Join(fmt.Errorf("%w; set TMPDIR to a folder with room for the index", err), s.Close())
	}
	s.IndexPath, s.PrivateIndex, s.Reserved = filepath.Join(scratch, "index.db"), true, 0
	return errors.Join(s.lend(false, open), os.RemoveAll(scratch))
}

func copyInto(name string, source *volume.Volume, blockSize int) (c volume.Copied, err error) {
	options := bucketOptions(os.Stderr)
	s, err := openStore(name, true, options)
	if errors.Is(err, errVacant) {
		s, err = createStore(name, blockSize, options)
	}
	if err != nil {
		return c, err
	}
	bar := progressBar{label: "copying"}
	defer bar.erase()
	ctx, stop := interruptible()
	defer stop()
	err = s.lend(true, func(s *store, options volume.Options) (err error) {
		c, err = volume.Copy(source, s.Store, options, func(done, total int64) error {
			if ctx.Err() != nil {
				return errors.New("the copy was cut short; run it again, which goes on from here")
			}
			return bar.update(done, total)
		})
		return err
	})
	return c, err
}

func reportCopy(c volume.Copied, source string, asJSON bool) (err error) {
	if asJSON {
		err = printJSON(copyResult{c.Blocks, c.StoredBytes, c.DamagedBlocks, c.Usage.Inodes, c.Usage.Snapshots, c.Usage.StoredBytes})
	} else {
		fmt.Printf("Copied %d blocks of %s. The copy has %d files and directories and %d snapshots, in %s.\n",
			c.Blocks, humanBytes(c.StoredBytes), c.Usage.Inodes, c.Usage.Snapshots, humanBytes(c.Usage.StoredBytes))
	}
	if c.DamagedBlocks > 0 {
		return fmt.Errorf("%d blocks are damaged in the source, and so in the copy; gpufs fsck %s names their files", c.DamagedBlocks, source)
	}
	return err
}
