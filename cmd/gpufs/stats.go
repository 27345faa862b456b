package main

import (
	"context"
	"fmt"
	"math"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/text/human"
	"github.com/gpufs/gpufs/internal/text/usage"
)

// stats is the output of --json. Its keys are never removed or renamed.
type stats struct {
	Mountpoint    string `json:"mountpoint"`
	Store         string `json:"store"`
	PID           int    `json:"pid"`
	SupervisorPID int    `json:"supervisor_pid"`
	Log           string `json:"log"`
	Metrics       string `json:"metrics"`
	ReadOnly      bool   `json:"read_only"`
	Failure       string `json:"failure"`
	Loss          string `json:"loss"`
	// CommitTimedOut is set if the sizes are those of the last commit, because the store did not finish a new one in time.
	CommitTimedOut bool `json:"commit_timed_out"`

	Inodes       int64         `json:"inodes"`
	Snapshots    int           `json:"snapshots"`
	BlockSize    int           `json:"block_size"`
	LogicalBytes int64         `json:"logical_bytes"`
	StoredBytes  int64         `json:"stored_bytes"`
	DiskBytes    int64         `json:"disk_bytes"`
	ReserveBytes int64         `json:"reserve_bytes"`
	FreeBytes    int64         `json:"free_bytes"`
	HeldBytes    int64         `json:"held_bytes"`
	Ratio        float64       `json:"ratio"`
	MaxSize      maxSizeStats  `json:"max_size"`
	Schedule     scheduleStats `json:"schedule"`
	// MasterKey is left out for a plain store.
	MasterKey *masterKeyStats `json:"master_key,omitempty"`
	// Scrub is left out for an older daemon.
	Scrub *scrubStats `json:"scrub,omitempty"`
	// These need a scan of the index, and are left out if none was made.
	CompressionRatio *float64    `json:"compression_ratio,omitempty"`
	SnapshotBytes    *int64      `json:"snapshot_bytes,omitempty"`
	Deltas           *deltaStats `json:"deltas,omitempty"`

	WrittenBytes int64        `json:"written_bytes"`
	ReadBytes    int64        `json:"read_bytes"`
	LostBytes    int64        `json:"lost_bytes"`
	Commits      int64        `json:"commits"`
	Buffer       bufferStats  `json:"buffer"`
	Cleaner      cleanerStats `json:"cleaner"`
	Pending      pendingStats `json:"pending"`

	Engine string     `json:"engine"`
	Codec  string     `json:"codec"`
	Level  int        `json:"level"`
	GPU    gpuStats   `json:"gpu"`
	CPU    blockStats `json:"cpu"`

	Restarts api.Restarts `json:"restarts"`
	// Health is left out for a store that is not mounted, and for an older daemon.
	Health *healthStats `json:"health,omitempty"`
}

type maxSizeStats struct {
	Bytes       int64 `json:"bytes"`
	StoredBytes int64 `json:"stored_bytes"`
	OptionBytes int64 `json:"option_bytes"`
}

type deltaStats struct {
	LogicalBytes  int64 `json:"logical_bytes"`
	StoredBytes   int64 `json:"stored_bytes"`
	StrandedBytes int64 `json:"stranded_bytes"`
}

type bufferStats struct {
	UsedBytes int64 `json:"used_bytes"`
	SizeBytes int64 `json:"size_bytes"`
}

type cleanerStats struct {
	MovedBytes   int64 `json:"moved_bytes"`
	RemovedBytes int64 `json:"removed_bytes"`
}

type pendingStats struct {
	Files   int64  `json:"files"`
	Problem string `json:"problem"`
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

func statsOf(s target.Stats) stats {
	u, a, e, d := s.Usage, s.Activity, s.Engine, s.Engine.Device
	out := stats{
		Mountpoint: string(s.Mountpoint), Store: string(s.Store), PID: s.PID, SupervisorPID: s.SupervisorPID,
		Log: string(s.Log), Metrics: s.Metrics,
		ReadOnly: s.ReadOnly || s.MountedReadOnly || s.Failure != "", Failure: string(s.Failure), Loss: string(s.Loss),
		CommitTimedOut: s.CommitTimedOut,
		Inodes:         u.Inodes, Snapshots: u.Snapshots, BlockSize: u.BlockSize, LogicalBytes: u.LogicalBytes, StoredBytes: u.StoredBytes,
		DiskBytes: u.DiskBytes, ReserveBytes: u.ReserveBytes, FreeBytes: u.FreeBytes, HeldBytes: u.HeldBytes,
		Ratio:        ratioOf(u.LogicalBytes, u.StoredBytes),
		MaxSize:      maxSizeStats{s.MaxSize.InEffect(), s.MaxSize.Stored, s.MaxSize.Option},
		WrittenBytes: a.BytesWritten, ReadBytes: a.BytesRead, LostBytes: a.BytesLost, Commits: a.Commits,
		Buffer: bufferStats{a.BufferedBytes, a.BufferBytes}, Cleaner: cleanerStats{a.BytesMoved, a.BytesRemoved},
		Pending: pendingStats{a.PendingFiles, string(a.PendingProblem)},
		Engine:  "cpu", Codec: s.Codec, Level: s.Level, CPU: blockStats{e.CPU.Compressed, e.CPU.Decompressed},
		GPU: gpuStats{
			Name: string(e.GPUName), Problem: string(e.Problem), blockStats: blockStats{e.GPU.Compressed, e.GPU.Decompressed},
			Batches: d.Batches, TransfersToDevice: d.TransfersToDevice, BytesToDevice: d.BytesToDevice,
			TransfersFromDevice: d.TransfersFromDevice, BytesFromDevice: d.BytesFromDevice,
			BuffersAllocated: d.BuffersAllocated, BuffersReused: d.BuffersReused,
			EventsCreated: d.EventsCreated, EventsReused: d.EventsReused,
			DeviceBytes: d.DeviceBytes, KernelSeconds: d.KernelTime.Seconds(), Fallbacks: e.Fallbacks,
		},
	}
	out.Health, out.Restarts = healthOf(s.Health), s.Restarts.WithAllCauses()
	out.MasterKey = masterKeyStatsOf(s.Key)
	out.Schedule = scheduleStatsOf(s.Schedule)
	out.Scrub = scrubStatsOf(s.Scrub)
	if e.OnGPU {
		out.Engine = "gpu"
	}
	if c := s.Contents; c != nil {
		out.CompressionRatio, out.SnapshotBytes = new(ratioOf(c.PlainBytes, c.StoredBytes)), &c.SnapshotBytes
		out.Deltas = &deltaStats{c.DeltaPlainBytes, c.DeltaBytes, c.StrandedBytes}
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
	var w watch
	var watching bool
	var seconds float64
	command := &cobra.Command{
		Use:   "stats [TARGET]",
		Short: "Show sizes, the ratio and what the GPU has done",
		Long: "Show sizes, the ratio and what the GPU has done.\n" +
			"TARGET is a path in a mount, or a store. Without TARGET, every mount of yours is shown, and so is\n" +
			"each daemon that has been unmounted and is still storing changes.\n" +
			"The command commits first. If the store is stalled, it shows the sizes of the last commit, and says so.\n\n" +
			"With --watch, each line shows the bytes written and read per second, the ratio, the GPU's share of the blocks,\n" +
			"how full the write buffer is, and the bytes that the cleaner moved and freed per second.",
		Example: "  gpufs stats\n  gpufs stats /mnt/x --json\n  gpufs stats /mnt/x --watch",
		Args:    cobra.MaximumNArgs(1),
		RunE: func(c *cobra.Command, args []string) error {
			w.interval = time.Duration(seconds * float64(time.Second))
			switch {
			case w.interval < 10*time.Millisecond || w.count < 0:
				return usage.Errorf("use an --interval of 0.01 seconds or more, and a --count of 1 or more")
			case watching || c.Flags().Changed("interval") || w.count > 0:
				return watchStats(w, args)
			case len(args) == 0:
				return showAllStats(c.Context(), w.asJSON)
			}
			return showStats(c, args[0], w.asJSON)
		},
	}
	command.Flags().BoolVar(&w.asJSON, "json", false, "print JSON: one object for a TARGET, an array without one, and one object per line with --watch")
	command.Flags().BoolVarP(&watching, "watch", "w", false, "print a line at each interval")
	command.Flags().Float64Var(&seconds, "interval", 1, "seconds between lines")
	command.Flags().IntVar(&w.count, "count", 0, "stop after `N` intervals")
	return takesKey(command)
}

func showStats(c *cobra.Command, name string, asJSON bool) error {
	t, err := findTarget(c, name)
	if err != nil {
		return err
	}
	found, err := t.Stats(c.Context())
	if err != nil {
		return err
	}
	if asJSON {
		return printJSON(statsOf(found))
	}
	statsOf(found).print()
	return nil
}

// ownDaemons returns the daemons of the user's mounts, and prints a line about each that does not answer.
func ownDaemons() (daemons []*control.Daemon, err error) {
	mounts, err := target.OwnMounts()
	for _, m := range mounts {
		if m.Err != nil {
			tellError(m.Err)
		} else {
			daemons = append(daemons, m.Daemon)
		}
	}
	return daemons, err
}

func showAllStats(ctx context.Context, asJSON bool) error {
	daemons, err := ownDaemons()
	if err != nil {
		return err
	}
	found, err := target.StatsOfAll(ctx, daemons)
	unmounted := control.Unmounted(ctx)
	if err != nil {
		tellError(err)
	}
	all := make([]stats, len(found))
	for i, s := range found {
		all[i] = statsOf(s)
	}
	if asJSON {
		// Programs take each element of the array for a mount, so these stay out of it.
		for _, message := range unmounted {
			human.Tell(os.Stderr, "warning: "+message)
		}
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
	for _, message := range unmounted {
		fmt.Println()
		printRow("UNMOUNTED", message)
	}
	return nil
}

func printRow(label, text string) { fmt.Printf("%-13s%s\n", label, human.Escape(text)) }

func (s stats) print() {
	if s.PID == 0 {
		printRow("store", s.Store+" (not mounted)")
	} else {
		printRow("mount", fmt.Sprintf("%s (pid %d)", s.Mountpoint, s.PID))
		printRow("store", s.Store)
		printRow("log", s.Log)
	}
	if s.Metrics != "" {
		printRow("metrics", s.Metrics)
	}
	if s.Failure != "" {
		printRow("READ-ONLY", s.Failure)
	}
	if outage := s.Health.outage(); outage != "" {
		printRow("OUTAGE", outage)
	}
	if s.Health.isFull() {
		printRow("FULL", "changes have been refused with ENOSPC; delete files or snapshots")
	}
	if s.Loss != "" {
		printRow("DATA LOST", s.Loss)
	} else if s.LostBytes > 0 {
		printRow("lost", human.Bytes(s.LostBytes)+" of mapped writes, in files that have since been deleted or truncated")
	}
	if s.CommitTimedOut {
		printRow("NOTE", "the store did not finish a commit in time, so the sizes below are those of the last commit")
	}
	printRow("data", fmt.Sprintf("%s in %s", human.Bytes(s.LogicalBytes), human.Inodes(s.Inodes)))
	stored := fmt.Sprintf("%s, ratio %.2f", human.Bytes(s.StoredBytes), s.Ratio)
	if s.CompressionRatio != nil {
		stored += fmt.Sprintf(" overall, and %.2f from compression alone", *s.CompressionRatio)
	}
	printRow("stored", stored)
	if s.Deltas != nil && s.Deltas.StoredBytes > 0 {
		printRow("deltas", s.Deltas.String())
	}
	const nearlyFull = 1 << 20
	if s.Deltas != nil && s.Deltas.StrandedBytes > 0 && s.FreeBytes < nearlyFull && s.PID != 0 {
		printRow("NOTE", "on a full disk those bases stay, since their deltas must be rewritten first; free a few MiB, or delete the deltas too")
	}
	if s.Snapshots > 0 && s.SnapshotBytes != nil {
		printRow("snapshots", fmt.Sprintf("%d; of what is stored, %s is only in snapshots", s.Snapshots, human.Bytes(*s.SnapshotBytes)))
	} else if s.Snapshots > 0 {
		printRow("snapshots", fmt.Sprintf("%d, whose data counts as stored", s.Snapshots))
	}
	s.MasterKey.printRows()
	s.Schedule.printRows()
	s.Scrub.print()
	if store.Location(s.Store).IsBucket() {
		printRow("in bucket", human.Bytes(s.DiskBytes))
	} else {
		printRow("on disk", fmt.Sprintf("%s, with a reserve of %s; %s free", human.Bytes(s.DiskBytes), human.Bytes(s.ReserveBytes), human.Bytes(s.FreeBytes)))
	}
	if s.MaxSize.Bytes > 0 {
		printRow("max_size", describeMaxSize(api.MaxSize{Stored: s.MaxSize.StoredBytes, Option: s.MaxSize.OptionBytes}))
	}
	if s.HeldBytes > 0 {
		printRow("held", human.Bytes(s.HeldBytes)+" of dead space, until a running copy no longer needs it")
	}
	if s.Pending.Files > 0 {
		pending := "about " + human.Count(s.Pending.Files, "file", "files") + " for delta=auto or dedup=auto"
		if s.Pending.Problem != "" {
			pending += "; waiting: " + s.Pending.Problem
		}
		printRow("pending", pending)
	}
	if s.ReadOnly && s.Failure == "" && s.PID != 0 {
		printRow("mounted", "read-only")
	}
	if s.PID != 0 && s.SupervisorPID == 0 {
		printRow("supervisor", "none, so the mount survives no crash and cannot restart; unmount and mount again")
	}
	printCounts("restarts", s.Restarts)
	if s.Health != nil {
		s.Health.print()
	}
	if s.PID != 0 {
		s.printEngine()
	}
}

func (d deltaStats) String() string {
	text := fmt.Sprintf("%s of data in %s", human.Bytes(d.LogicalBytes), human.Bytes(d.StoredBytes))
	if d.StrandedBytes > 0 {
		text += fmt.Sprintf("; another %s is kept only as their bases", human.Bytes(d.StrandedBytes))
	}
	return text
}

func (s stats) printEngine() {
	g := s.GPU
	engine := fmt.Sprintf("%s, %s level %d", s.Engine, s.Codec, s.Level)
	if s.Engine == "gpu" {
		engine += ", on " + g.Name
	} else if g.Problem != "" {
		engine += "; no GPU: " + g.Problem
	}
	printRow("engine", engine)
	share := func(onGPU, onCPU int64) string {
		return fmt.Sprintf("%s on the GPU (%.1f%%), %d on the CPU", human.Blocks(onGPU), 100*float64(onGPU)/float64(max(onGPU+onCPU, 1)), onCPU)
	}
	printRow("compressed", share(g.BlocksCompressed, s.CPU.BlocksCompressed))
	printRow("decoded", share(g.BlocksDecompressed, s.CPU.BlocksDecompressed))
	if g.Batches == 0 {
		return
	}
	printRow("GPU batches", fmt.Sprintf("%d, with %.2f s in kernels; %d fell back to the CPU", g.Batches, g.KernelSeconds, g.Fallbacks))
	printRow("GPU copies", fmt.Sprintf("%d to the GPU (%s), %d from it (%s)",
		g.TransfersToDevice, human.Bytes(g.BytesToDevice), g.TransfersFromDevice, human.Bytes(g.BytesFromDevice)))
	printRow("GPU buffers", fmt.Sprintf("%d allocated (%s), %s", g.BuffersAllocated, human.Bytes(g.DeviceBytes), human.Count(g.BuffersReused, "reuse", "reuses")))
	printRow("GPU events", fmt.Sprintf("%d created, %s", g.EventsCreated, human.Count(g.EventsReused, "reuse", "reuses")))
}
