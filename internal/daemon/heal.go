package daemon

import (
	"path/filepath"
	"strings"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/daemon/mountopt"
	"github.com/gpufs/gpufs/internal/daemon/storeopen"
	"github.com/gpufs/gpufs/internal/keysource"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/text/usage"
)

// checkHealOptions judges by names alone, so it never waits for the backup.
func (c *Config) checkHealOptions(heal mountopt.HealOptions) error {
	for _, path := range []string{heal.From, heal.KeyFile} {
		if strings.HasPrefix(filepath.Clean(path)+"/", c.Mountpoint+"/") {
			return usage.Errorf("%s is in this mount, and so cannot help to heal it; name a place outside", path)
		}
	}
	if heal.From != "" && filepath.Clean(heal.From) == filepath.Clean(string(c.Store)) {
		return usage.Errorf("option heal_from: that is the store itself; name a backup that gpufs copy has made")
	}
	return nil
}

// backupNamed describes a backup. Without a key of its own, it is tried with the mount's, as gpufs copy gives that to a new backup.
func (d *daemon) backupNamed(name string, key keysource.Source) storeopen.BackupConfig {
	options := &d.config.Options
	fallback := keysource.Source{File: options.Key.File, Command: options.Key.Command}
	return storeopen.BackupConfig{Name: name, Key: key, Fallback: fallback, CacheDir: options.Bucket.CacheDir}
}

func (d *daemon) ownBackup() storeopen.BackupConfig {
	heal := d.config.Options.Heal
	return d.backupNamed(heal.From, keysource.Source{File: heal.KeyFile, Hint: "heal_key_file=FILE"})
}

// backupForScrub returns nil if the arguments name no backup.
func (d *daemon) backupForScrub(args api.ScrubArgs) (*private.Backup, error) {
	from := string(args.From)
	if from == "" {
		return nil, nil
	}
	if err := d.config.checkHealOptions(mountopt.HealOptions{From: from}); err != nil {
		return nil, api.Errorf(api.CodeBadRequest, "%v", err)
	}
	key := keysource.Source{Hint: "--from-key-file FILE", Required: len(args.FromKey) > 0}
	if key.Required {
		key = key.With(args.FromKey)
	}
	backup := d.backupNamed(from, key)
	if err := backup.Check(); err != nil {
		return nil, api.Errorf(api.CodeBadRequest, "the daemon cannot heal from the backup: %v", err)
	}
	return backup.Backup(), nil
}

// attachBackup comes before each opening of the volume.
func (d *daemon) attachBackup(described private.DescribedStore) {
	if d.config.Options.Heal.From != "" {
		private.SetBackup(described, d.ownBackup().Backup())
	}
}

// checkBackupInBackground logs a mistyped name or a wrong key long before the backup is needed.
func (d *daemon) checkBackupInBackground() {
	backup := d.ownBackup()
	if backup.Name == "" {
		return
	}
	go func() {
		if err := backup.Check(); err != nil {
			d.log.Warn("the backup cannot be used for healing at present", "backup", backup.Name, "error", err)
		}
	}()
}
