package private

import (
	"github.com/gpufs/gpufs/internal/jobs/heal"
	"github.com/gpufs/gpufs/internal/store"
)

type (
	// Backup says how to reach a store that has good copies of a volume's blocks.
	Backup = heal.Backup
	// Healing describes the use of backups since a volume was opened.
	Healing = heal.Status
)

// DescribedStore is a *volume.Store.
type DescribedStore interface {
	Limit(int64, func() int64) error
}

// Package volume sets these.
var (
	// SetBackup makes a volume that is opened in the store heal its damaged blocks from a backup, which may be nil.
	SetBackup func(DescribedStore, *Backup)
	// StoreOf returns a store in the form that Backup.Open must give.
	StoreOf func(DescribedStore) *store.Store
)
