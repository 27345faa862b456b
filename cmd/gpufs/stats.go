package main

import (
	"fmt"
	"math"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/internal/mounttable"
	"github.com/gpufs/gpufs/volume"
)

// stats is the output of --json. Its keys are never removed or renamed.
type stats struct {
	Mountpoint string `json:"mountpoint"`
	Store      string `json:"store"`
	PID        int    `json:"pid"`
	Log        string `json:"log"`
	ReadOnly   bool   `json:"read_only"`
	Failure    string `json:"failure"`

	Inodes       int64   `json:"inodes"`
	Snapshots    int     `json:"snapshots"`
	BlockSize    int     `json:"block_size"`
	LogicalBytes int64   `json:"logical_bytes"`
	StoredBytes  int64   `json:"stored_bytes"`
	DiskBytes    int64   `json:"disk_bytes"`
	ReserveBytes int64   `json:"reserve_bytes"`
	FreeBytes    int64   `json:"free_bytes"`
	Ratio        float64 `json:"ratio"`

	Engine string     `json:"engine"`
	Codec  string     `json:"codec"`
	Level  int        `json:"level"`
	GPU    gpuStats   `json:"gpu"`
	CPU    blockStats `json:"cpu"`
}

type blockStats struct {
	BlocksCompressed   int64 `json:"blocks_compressed"`
	BlocksDecompressed int64 `json:"blocks_decompressed"`
}

type gpuStats struct {
	Name    string `json:"name"`
	Problem string `json:"problem"`
	blockStats
	Batches             int64   `json:"batches"`
	TransfersToDevice   int64   `json:"transfers_to_device"`
	BytesToDevice       int64   `json:"bytes_to_device"`
	TransfersFromDevice int64   `json:"transfers_from_device"`
	BytesFromDevice     int64   `json:"bytes_from_device"`
	BuffersAllocated    int64   `json:"buffers_allocated"`
	BuffersReused       int64   `json:"buffers_reused"`
	EventsCreated       int64   `json:"events_created"`
	EventsReused        int64   `json:"events_reused"`
	DeviceBytes         int64   `json:"device_bytes"`
	KernelSeconds       float64 `json:"kernel_seconds"`
	Fallbacks           int64   `json:"fallbacks"`
}

func statsOf(s control.Status) stats {
	u, e, d := s.Usage, s.Engine, s.Engine.Device
	out := stats{
		Mountpoint: s.Mountpoint, Store: s.Store, PID: s.PID, Log: s.Log,
		ReadOnly: s.ReadOnly || s.Failure != "", Failure: s.Failure,
		Inodes: u.Inodes, Snapshots: u.Snapshots, BlockSize: u.BlockSize, LogicalBytes: u.LogicalBytes, StoredBytes: u.StoredBytes,
		DiskBytes: u.DiskBytes, ReserveBytes: u.ReserveBytes, FreeBytes: u.FreeBytes, Ratio: ratioOf(u.LogicalBytes, u.StoredBytes),
		Engine: "cpu", Codec: s.Codec, Level: s.Level, CPU: blockStats{e.CPU.Compressed, e.CPU.Decompressed},
		GPU: gpuStats{
			Name: e.GPUName, Problem: e.Problem, blockStats: blockStats{e.GPU.Compressed, e.GPU.Decompressed},
			Batches: d.Batches, TransfersToDevice: d.TransfersToDevice, BytesToDevice: d.BytesToDevice,
			TransfersFromDevice: d.TransfersFromDevice, BytesFromDevice: d.BytesFromDevice,
			BuffersAllocated: d.BuffersAllocated, BuffersReused: d.BuffersReused,
			EventsCreated: d.EventsCreated, EventsReused: d.EventsReused,
			DeviceBytes: d.DeviceBytes, KernelSeconds: d.KernelTime.Seconds(), Fallbacks: e.Fallbacks,
		},
	}
	if e.OnGPU {
		out.Engine = "gpu"
	}
	return out
}

func ratioOf(logical, stored int64) float64 {
	if stored == 0 {
		return 1
	}
	return math.Round(1e6*float64(logical)/float64(stored)) / 1e6
}

func statsCommand() *cobra.Command {
	var asJSON bool
	command := &cobra.Command{
		Use:     "stats [TARGET]",
		Short:   "Show sizes, the ratio and what the GPU has done",
		Long:    "Show sizes, the ratio and what the GPU has done.\nTARGET is a path in a mount, or a store. Without it, every mount is shown.",
		Example: "  gpufs stats\n  gpufs stats /mnt/x --json",
		Args:    cobra.MaximumNArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			if len(args) == 0 {
				return showAllStats(asJSON)
			}
			t, err := findTarget(args[0])
			if err != nil {
				return err
			}
			s, err := t.stats()
			if err != nil {
				return err
			} else if asJSON {
				return printJSON(s)
			}
			s.print()
			return nil
		},
	}
	command.Flags().BoolVar(&asJSON, "json", false, "print JSON: an object, or without TARGET an array")
	return command
}

func (t target) stats() (stats, error) {
	if t.daemon != nil {
		return statsOf(currentStatus(t.daemon)), nil
	}
	status := control.Status{Store: t.store}
	err := t.withVolume(false, func(v *volume.Volume) (err error) {
		status.Usage, err = v.Usage()
		return err
	})
	return statsOf(status), err
}

// currentStatus commits first, so that the sizes take in what was just written. If that fails or is slow, the sizes
// are those of the last commit.
func currentStatus(daemon *control.Daemon) control.Status {
	synced := make(chan control.Status, 1)
	go func() {
		reply, _ := daemon.Do(control.Sync)
		synced <- reply.Status
	}()
	select {
	case status := <-synced:
		if status.PID != 0 && !status.Finishing {
			return status
		}
	case <-time.After(10 * time.Second):
	}
	return daemon.Status
}

func showAllStats(asJSON bool) error {
	mounts, err := mounttable.All()
	if err != nil {
		return err
	}
	all, seen := []stats{}, map[uint64]bool{}
	for _, m := range mounts {
		if seen[m.Device] || m.Owner != os.Geteuid() && os.Geteuid() != 0 {
			continue
		}
		seen[m.Device] = true
		if daemon, err := control.ForMount(m); err != nil {
			tell(os.Stderr, unreachable(m, err).Error())
		} else {
			all = append(all, statsOf(currentStatus(daemon)))
		}
	}
	if asJSON {
		return printJSON(all)
	}
	if len(all) == 0 {
		fmt.Println("You have no gpufs mounts.")
	}
	for i, s := range all {
		if i > 0 {
			fmt.Println()
		}
		s.print()
	}
	return nil
}

func (s stats) print() {
	row := func(label, text string) { fmt.Printf("%-13s%s\n", label, printable(text)) }
	if s.PID == 0 {
		row("store", s.Store+" (not mounted)")
	} else {
		row("mount", fmt.Sprintf("%s (pid %d)", s.Mountpoint, s.PID))
		row("store", s.Store)
		row("log", s.Log)
	}
	if s.Failure != "" {
		row("READ-ONLY", s.Failure)
	}
	row("data", fmt.Sprintf("%s in %d files and directories", humanBytes(s.LogicalBytes), s.Inodes))
	row("stored", fmt.Sprintf("%s, ratio %.2f", humanBytes(s.StoredBytes), s.Ratio))
	if s.Snapshots > 0 {
		row("snapshots", fmt.Sprintf("%d, whose data counts as stored", s.Snapshots))
	}
	row("on disk", fmt.Sprintf("%s, with a reserve of %s; %s free", humanBytes(s.DiskBytes), humanBytes(s.ReserveBytes), humanBytes(s.FreeBytes)))
	if s.PID == 0 {
		return
	}

	g := s.GPU
	engine := fmt.Sprintf("%s, %s level %d", s.Engine, s.Codec, s.Level)
	if s.Engine == "gpu" {
		engine += ", on " + g.Name
	} else if g.Problem != "" {
		engine += "; no GPU: " + g.Problem
	}
	row("engine", engine)
	share := func(onGPU, onCPU int64) string {
		return fmt.Sprintf("%d blocks on the GPU (%.1f%%), %d on the CPU", onGPU, 100*float64(onGPU)/float64(max(onGPU+onCPU, 1)), onCPU)
	}
	row("compressed", share(g.BlocksCompressed, s.CPU.BlocksCompressed))
	row("decoded", share(g.BlocksDecompressed, s.CPU.BlocksDecompressed))
	if g.Batches == 0 {
		return
	}
	row("GPU batches", fmt.Sprintf("%d, with %.2f s in kernels; %d fell back to the CPU", g.Batches, g.KernelSeconds, g.Fallbacks))
	row("GPU copies", fmt.Sprintf("%d up (%s), %d down (%s)",
		g.TransfersToDevice, humanBytes(g.BytesToDevice), g.TransfersFromDevice, humanBytes(g.BytesFromDevice)))
	row("GPU buffers", fmt.Sprintf("%d allocated (%s), %d reuses", g.BuffersAllocated, humanBytes(g.DeviceBytes), g.BuffersReused))
	row("GPU events", fmt.Sprintf("%d created, %d reuses", g.EventsCreated, g.EventsReused))
}
