// Package toapi converts the results of the volume and the engine to the types of the control protocol. The daemon sends
// the converted values, and a command that works on an unmounted store prints them with the same code. It holds no state.
package toapi

import (
	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/engine"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/volume"
)

// ErrorText returns an error's message, or "" for nil.
func ErrorText(err error) api.Text {
	if err == nil {
		return ""
	}
	return api.Text(err.Error())
}

// Usage converts a volume's sizes.
func Usage(u volume.Usage) api.Usage {
	return api.Usage{
		Inodes: u.Inodes, Snapshots: u.Snapshots, BlockSize: u.BlockSize, LogicalBytes: u.LogicalBytes, StoredBytes: u.StoredBytes,
		DiskBytes: u.DiskBytes, ReserveBytes: u.ReserveBytes, FreeBytes: u.FreeBytes, HeldBytes: u.HeldBytes,
	}
}

// Activity converts a volume's counters.
func Activity(a volume.Activity) api.Activity {
	return api.Activity{
		BytesWritten: a.BytesWritten, BytesRead: a.BytesRead, BytesLost: a.BytesLost, Commits: a.Commits,
		BufferedBytes: a.BufferedBytes, BufferBytes: a.BufferBytes, BytesMoved: a.BytesMoved, BytesRemoved: a.BytesRemoved,
		PendingFiles: a.PendingFiles, PendingProblem: api.Text(a.PendingProblem),
	}
}

// Engine converts an engine's status.
func Engine(e engine.Status) api.Engine {
	d := e.Device
	return api.Engine{
		OnGPU: e.OnGPU, GPUName: api.Text(e.GPUName), Problem: api.Text(e.Problem), NeedsRemount: e.NeedsRemount, Fallbacks: e.Fallbacks,
		CPU: api.BlockCounts{Compressed: e.CPU.Compressed, Decompressed: e.CPU.Decompressed},
		GPU: api.BlockCounts{Compressed: e.GPU.Compressed, Decompressed: e.GPU.Decompressed},
		Device: api.GPUCounters{
			Batches: d.Batches, TransfersToDevice: d.TransfersToDevice, BytesToDevice: d.BytesToDevice,
			TransfersFromDevice: d.TransfersFromDevice, BytesFromDevice: d.BytesFromDevice,
			BuffersAllocated: d.BuffersAllocated, BuffersReused: d.BuffersReused,
			EventsCreated: d.EventsCreated, EventsReused: d.EventsReused, DeviceBytes: d.DeviceBytes, KernelTime: d.KernelTime,
		},
	}
}

// Contents converts the result of a scan of the index.
func Contents(c private.Contents) api.Contents {
	return api.Contents{
		PlainBytes: c.PlainBytes, StoredBytes: c.StoredBytes, SnapshotBytes: c.SnapshotBytes,
		DeltaPlainBytes: c.DeltaPlainBytes, DeltaBytes: c.DeltaBytes, StrandedBytes: c.StrandedBytes,
	}
}

// Outcome converts the result of a deduplication, a recompression or the deletion of a snapshot.
func Outcome(o volume.Outcome) api.Outcome {
	return api.Outcome{
		Files: o.Files, LogicalBytes: o.LogicalBytes, Changed: o.Changed, Unreadable: o.Unreadable,
		StoredBefore: o.StoredBefore, StoredAfter: o.StoredAfter, Excluded: o.Excluded, Serving: o.Serving,
	}
}

// Snapshot converts the description of a snapshot.
func Snapshot(s volume.SnapshotInfo) api.Snapshot {
	return api.Snapshot{Name: api.Text(s.Name), Time: s.Time, Inodes: s.Inodes, LogicalBytes: s.LogicalBytes, OwnBytes: s.OwnBytes, Kind: s.Kind}
}

// SnapshotList converts a list of snapshots.
func SnapshotList(snapshots []volume.SnapshotInfo) (list api.SnapshotList) {
	for _, s := range snapshots {
		list.Snapshots = append(list.Snapshots, Snapshot(s))
	}
	return list
}

// CheckReport converts the result of a check.
func CheckReport(r volume.Report) api.CheckReport {
	report := api.CheckReport{
		Inodes: r.Inodes, Blocks: r.Blocks, StoredBytes: r.StoredBytes,
		LogProblems: api.Texts(r.LogProblems), IndexProblems: api.Texts(r.IndexProblems), SetAside: api.Texts(r.SetAside),
	}
	for _, file := range r.Damaged {
		damaged := api.DamagedFile{Ino: uint64(file.Ino), Paths: api.Texts(file.Paths), Cause: api.Text(file.Cause)}
		for _, lost := range file.Lost {
			damaged.Lost = append(damaged.Lost, api.Range{Offset: lost.Offset, Length: lost.Length})
		}
		report.Damaged = append(report.Damaged, damaged)
	}
	return report
}

// FeatureList lists the format features of a store together with those that it could get.
func FeatureList(enabled features.Set) (list api.FeatureList) {
	for _, f := range features.All().Union(enabled).List() {
		list.Features = append(list.Features, api.Feature{
			Name: f.Name, Enabled: enabled.Has(f), Known: f.Known(), Class: f.Class.String(), Description: f.Description(),
		})
	}
	return list
}
