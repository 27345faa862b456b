package daemon

import (
	"context"
	"errors"
	"sync"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/daemon/toapi"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/sys/wait"
	"github.com/gpufs/gpufs/volume"
)

// This file has the commands of users who are not administrators. Such a user can send any inode number, so each must come with a
// proof that the kernel has let them read that file. The handlers do not fetch dirty pages, which would disturb everybody's mappings.

// maxUserJobs bounds the memory that users' jobs take.
const maxUserJobs = 4

// userJobs admits one job of each user at a time, and maxUserJobs in all.
type userJobs struct {
	mu      sync.Mutex // guards running, and is a leaf
	running map[uint32]bool
	ended   wait.Cond
}

// begin waits for a user's turn. Unless it fails, the caller must call end.
func (u *userJobs) begin(ctx context.Context, uid uint32) error {
	u.mu.Lock()
	defer u.mu.Unlock()
	for u.running[uid] || len(u.running) == maxUserJobs {
		if err := u.ended.Wait(ctx, &u.mu); err != nil {
			return err
		}
	}
	if u.running == nil {
		u.running = map[uint32]bool{}
	}
	u.running[uid] = true
	return nil
}

func (u *userJobs) end(uid uint32) {
	u.mu.Lock()
	defer u.mu.Unlock()
	delete(u.running, uid)
	u.ended.Broadcast()
}

// userJob is DedupFor, RecompressFor or a form of DeltaFor.
type userJob func(private.User, []private.Ino, private.Progress) (private.UserOutcome, error)

func (d *daemon) runForUser(c volumeCall, args api.TreeArgs, job userJob) (api.Outcome, error) {
	if len(args.Inodes) == 0 || len(args.Proofs) != len(args.Inodes) {
		return api.Outcome{}, api.Errorf(api.CodeBadRequest, `the arguments must list at least one inode number in "inodes", and a proof for each in "proofs"`)
	}
	tops := make([]private.Ino, len(args.Inodes))
	for i, number := range args.Inodes {
		if err := c.CheckProof(number, args.Proofs[i]); err != nil {
			return api.Outcome{}, err
		}
		tops[i] = private.Ino(number)
		if tops[i].InSnapshot() {
			return api.Outcome{}, api.Errorf(api.CodeFailed, "what is under %s cannot be changed; name a path outside it", volume.SnapshotsName)
		}
	}
	if err := d.userJobs.begin(c.ctx, c.Caller.UID); err != nil {
		return api.Outcome{}, err
	}
	defer d.userJobs.end(c.Caller.UID)
	outcome, err := job(private.User{UID: c.Caller.UID, Groups: c.Caller.Groups}, tops, c.Progress)
	result := toapi.Outcome(volume.Outcome(outcome.Outcome))
	result.Held = outcome.Held
	return result, err
}

func (d *daemon) deltaForUser(c volumeCall, args api.DeltaArgs) (api.Outcome, error) {
	if args.Base != 0 {
		if err := c.CheckProof(args.Base, args.BaseProof); err != nil {
			return api.Outcome{}, err
		}
	}
	return d.runForUser(c, api.TreeArgs{Inodes: args.Inodes, Proofs: args.Proofs},
		func(user private.User, tops []private.Ino, progress private.Progress) (private.UserOutcome, error) {
			outcome, err := private.VolumeOf(c.volume).DeltaFor(user, tops, private.Ino(args.Base), progress)
			if errors.Is(err, private.ErrUnreadableBase) {
				err = withCode(api.CodeFailed, private.ErrUnreadableBase)
			}
			return outcome, err
		})
}

func (d *daemon) nameSnapshots(c volumeCall, args api.ProofArgs) (list api.SnapshotNames, err error) {
	if err := c.CheckProof(uint64(volume.SnapshotsDirectory), args.Proof); err != nil {
		return list, err
	}
	for name, created := range private.VolumeOf(c.volume).SnapshotTimes() {
		list.Snapshots = append(list.Snapshots, api.SnapshotName{Name: api.Text(name), Time: created})
	}
	return list, nil
}
