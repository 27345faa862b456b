package toapi

import (
	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/private"
)

// Schedule converts the status of the snapshot schedule. readOnly is for a mount that takes no changes.
func Schedule(status private.ScheduleStatus, readOnly bool) api.Schedule {
	s := status.Schedule
	converted := api.Schedule{
		Hourly: s.Hourly, Daily: s.Daily, Weekly: s.Weekly, MinFreeBytes: s.MinFreeBytes, MinFreePercent: s.MinFreePercent,
		Last: status.Last, Problem: ErrorText(status.Problem),
	}
	switch {
	case s.IsOn() && status.InCopy:
		converted.Paused = "the store is an unchanged copy, which must stay equal to its source"
	case s.IsOn() && readOnly:
		converted.Paused = "this mount is read-only"
	}
	return converted
}

// Deletion converts the result of deleting several snapshots.
func Deletion(d private.Deletion) api.Deletion {
	return api.Deletion{Names: api.Texts(d.Names), FreedBytes: d.FreedBytes}
}
