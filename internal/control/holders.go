package control

import (
	"fmt"
	"strings"

	"github.com/gpufs/gpufs/internal/sys/mounttable"
	"github.com/gpufs/gpufs/internal/text/human"
)

// A daemon serves its filesystem, and holds its store, until the last mount of it has gone from every mount namespace.
// Exiting sooner would break a container that still uses it. So each message about a daemon that outlives its mountpoint
// says what keeps it running, and what the user can do about that.

// IsMountedHere reports whether the daemon's mountpoint shows its filesystem in this mount namespace.
func (d *Daemon) IsMountedHere() bool {
	m, found, _ := mounttable.At(string(d.Status.Mountpoint)) // Without a mount table, no mount is found.
	return found && m.Device == d.Status.Device && m.Source == string(d.Status.Store)
}

// SharesView reports whether the daemon has this process's mount and pid namespaces, so that its paths and its pid mean the
// same here.
func (d *Daemon) SharesView() bool { return d.sharesViewAs(d.owner) }

// IsOwn is like SharesView, but is false unless the daemon runs as root or as this user.
func (d *Daemon) IsOwn() bool { return d.sharesViewAs(0) }

func (d *Daemon) sharesViewAs(owner int) bool {
	conn, err := dial(d.socket, owner)
	if err != nil {
		return false
	}
	_ = conn.Close() // Nothing was written to it.
	return conn.pid == d.Status.PID && mounttable.SharesView(conn.pid)
}

// WhyStillRunning returns a clause that names what still uses the daemon's filesystem, followed by the cure.
func (d *Daemon) WhyStillRunning() string {
	device := d.Status.Device
	if mounts := mounttable.Of(device); len(mounts) > 0 {
		return fmt.Sprintf("it is still mounted at %s; unmount %[1]s", mounts[0].Point)
	}
	kill := fmt.Sprintf("run kill %d, which makes everything durable and disconnects the filesystem", d.Status.PID)
	if holders := mounttable.OtherNamespaces(device); len(holders) > 0 {
		return fmt.Sprintf("it is still mounted in the mount namespace of %s; end that process or container, or %s", abbreviate(holders), kill)
	}
	if users := mounttable.UsersOf(device); len(users) > 0 {
		return fmt.Sprintf("its files are still in use by %s; close them, or %s", abbreviate(users), kill)
	}
	return "a container or a process that cannot be seen from here still uses it; end that, or " + kill
}

func abbreviate(processes []string) string {
	const maxNamed = 3
	if len(processes) <= maxNamed {
		return strings.Join(processes, ", ")
	}
	return strings.Join(processes[:maxNamed], ", ") + " and " + human.Count(int64(len(processes)-maxNamed), "other", "others")
}
