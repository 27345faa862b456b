package tests

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// machine is the prologue of the scripts that onMachine runs. It overlays the system's folders in private mount and PID
// namespaces, so a script can install things without changing the real system. A script starts in $WORK. It can use
// `fails` for a command that must fail, and `as_nobody` to run a command as an ordinary user.
const machine = `
	mount -t tmpfs -o mode=755 none "$WORK"; cd "$WORK"
	for top in etc usr var sbin lib; do
		test -L /$top && continue
		mkdir -p .layers/$top .layers/work-$top
		test $top = etc && cp -L /etc/hosts /etc/resolv.conf .layers/etc
		mount -t overlay -o lowerdir=/$top,upperdir=.layers/$top,workdir=.layers/work-$top none /$top
	done
	mkdir -p /run/mount; mount -t tmpfs none /run/mount; mount -t tmpfs -o mode=755 none /mnt
	# The package's scripts must not reach the real systemd.
	if test -d /run/systemd/system; then mount -t tmpfs none /run/systemd; fi
	# The copies of other gpufs mounts would keep their daemons alive, and doctor would check them.
	umount --all --types fuse.gpufs --lazy --internal-only --no-canonicalize
	# Distributions let everyone open the FUSE device, and containers often do not.
	mknod -m 666 .layers/fuse c 10 229; mount --bind .layers/fuse /dev/fuse
	mkdir home; chown 65534:65534 home; : > /etc/fstab; rm -f /etc/filesystems
	fails() { if "$@"; then echo "this has not failed: $*" >&2; exit 1; fi; }
	as_nobody() { setpriv --reuid 65534 --regid 65534 --clear-groups env -C "$WORK/home" HOME="$WORK/home" XDG_DATA_HOME= "$@"; }
	set -x
`

func onMachine(t *testing.T, script string) outcome {
	needRoot(t)
	needFolder(t)
	checkout, err := filepath.Abs("..")
	require.NoError(t, err)
	command := exec.Command("unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc", "bash", "-euo", "pipefail", "-c", machine+script)
	command.Env = append(os.Environ(), "WORK="+tempDir(t), "CHECKOUT="+checkout, "BINARY="+binary, "LC_ALL=C", "PATH="+os.Getenv("PATH")+":/usr/local/bin:/usr/sbin:/sbin")
	return execute(t, command)
}

const withHelpers = `
	cp "$BINARY" /usr/local/bin/gpufs; mkdir /mnt/x
	eval "$(gpufs doctor | sed -n 's/.*install the package, or as root: //p')"
	seq 3000000 > numbers
	# round_trip also checks that the daemon has exited when umount returns, which means that it has committed everything.
	round_trip() {
		"$@"; local pid=$(gpufs stats /mnt/x --json | sed -n 's/.*"pid": \(.*\),/\1/p')
		cp "$WORK/numbers" /mnt/x/file; umount /mnt/x; fails grep -qs gpufs /proc/$pid/cmdline
		"$@"; cmp "$WORK/numbers" /mnt/x/file; rm /mnt/x/file; umount /mnt/x
	}
`

func TestEachFormOfMount(t *testing.T) {
	onMachine(t, withHelpers+`
		round_trip mount -t gpufs gpufs /mnt/x
		test -f /var/lib/gpufs/x-*/superblock
		round_trip mount -t gpufs "$WORK/a, b" /mnt/x -o codec=LZ4,noatime,_netdev
		round_trip mount -t fuse.gpufs relative/ /mnt/x/
		test -f relative/superblock
		round_trip gpufs mount /mnt/x

		echo "$WORK/a,\040b /mnt/x gpufs nofail,x-systemd.automount,compress=zstd:6 0 0" > /etc/fstab
		round_trip mount /mnt/x
		echo "gpufs /mnt/x gpufs defaults 0 0" > /etc/fstab
		round_trip mount -a
		mount -a; mount -a; test $(grep -c ' /mnt/x ' /proc/mounts) = 1; fails mount /mnt/x; (cd /mnt && umount x)

		# The source "gpufs" means the default store even if a folder has that name. "./gpufs" names the folder.
		mkdir gpufs; round_trip mount /mnt/x; round_trip mount -t gpufs gpufs /mnt/x; fails test -e gpufs/superblock
		round_trip mount -t gpufs ./gpufs /mnt/x; test -e gpufs/superblock

		mount -f -t gpufs fake /mnt/x; fails mountpoint -q /mnt/x; fails test -e fake
		status=0; mount -t gpufs gpufs /mnt/x -o turbo || status=$?; test $status = 1
		status=0; mount -t gpufs gpufs /mnt/missing || status=$?; test $status = 32
		round_trip mount -s -t gpufs gpufs /mnt/x -o turbo
		mount /mnt/x; gpufs unmount /mnt/x; fails test -s /run/mount/utab
	`).ok(t)
}

func TestRemountAndTheWaysToUmount(t *testing.T) {
	result := onMachine(t, withHelpers+`
		mount -t gpufs "$WORK/s" /mnt/x -o level=6; cp numbers /mnt/x
		mount -o remount,ro /mnt/x; fails touch /mnt/x/new; mount -o remount,rw /mnt/x; touch /mnt/x/new
		fails mount -o remount,dirsync /mnt/x

		exec 7< /mnt/x/numbers; fails umount /mnt/x
		umount -r /mnt/x; fails touch /mnt/x/new
		umount -l /mnt/x; fails mountpoint -q /mnt/x; cmp numbers - <&7; exec 7<&-
		mount -t gpufs "$WORK/s" /mnt/x -o ro; fails mount -o remount,rw /mnt/x; umount -f /mnt/x
		mount -t gpufs "$WORK/s" /mnt/x; cmp numbers /mnt/x/numbers; umount /mnt/x

		as_nobody mkdir mine; echo "$WORK/home/store $WORK/home/mine gpufs user,noauto 0 0" > /etc/fstab
		as_nobody bash -ec 'mount mine; echo kept > mine/file; umount mine; flock -n store true; mount mine; grep kept mine/file; umount mine'
	`)
	result.ok(t)
	require.Contains(t, result.stderr, "dirsync cannot change")
	require.Contains(t, result.stderr, "is busy, in use by bash")
}

func TestBareMountLeavesOthersAlone(t *testing.T) {
	onMachine(t, withHelpers+`
		mkdir empty
		others() {
			# Which loop device is free depends on what else runs on the machine.
			for source in /dev/sdz9 empty "$WORK/missing" none numbers; do mount $source /mnt/x 2>&1 || echo $?; done | sed 's/loop[0-9]*/loop/'
			mount -t tmpfs none /mnt/x; umount /mnt/x; mount --bind empty /mnt/x; umount /mnt/x; ls -A . empty
		}
		before=$(others 2>/dev/null); fails mount gpufs /mnt/x
		printf 'gpufs\n*\n' > /etc/filesystems
		diff <(echo "$before") <(others 2>/dev/null)
		round_trip mount gpufs /mnt/x
		round_trip mount -vt gpufs "$WORK/named" /mnt/x
		echo "$WORK/listed /mnt/x gpufs defaults 0 0" > /etc/fstab; round_trip mount /mnt/x
	`).ok(t)
}

const copyCheckout = `
	mkdir checkout; tar -C "$CHECKOUT" --exclude=./bin --exclude='./.?*' --exclude='./python/.?*' -c . | tar -C checkout -x --no-same-owner
`

// storeATree copies a tree into a mount and compares it, as root and as an ordinary user. gpufs must be installed.
const storeATree = `
	for user in env as_nobody; do $user bash -euxc '
		mkdir mnt; gpufs mount mnt; cp -R "$0" mnt/tree; gpufs unmount mnt
		gpufs mount mnt; diff -r "$0" mnt/tree; gpufs unmount mnt' "$WORK/checkout"
	done
`

func TestDebianPackage(t *testing.T) {
	if !thorough {
		t.Skip("this builds for a minute or two; set GPUFS_THOROUGH=1")
	}
	_, err := exec.LookPath("lintian")
	require.NoError(t, err, "install the package lintian")
	onMachine(t, copyCheckout+`
		make -C checkout deb; lintian --allow-root --fail-on error checkout/bin/gpufs_*.deb
		dpkg -i checkout/bin/gpufs_*.deb; test -z "$(dpkg -L gpufs | grep -Ev '^/(\.$|usr)')"`+storeATree+`
		gpufs doctor > findings || true; grep '^ok *mount helpers' findings
		mkdir /mnt/x; mount -t gpufs gpufs /mnt/x; umount /mnt/x; dpkg -r gpufs; fails test -L /sbin/mount.gpufs

		# On an older system, /sbin is a folder of its own.
		mkdir -p older/sbin older/var/lib/dpkg
		on_older() { dpkg --root="$WORK/older" --force-script-chrootless --force-depends "$@"; }
		on_older -i checkout/bin/gpufs_*.deb; diff <(ls older/sbin) <(ls older/usr/sbin)
		test "older$(readlink older/sbin/mount.gpufs)" -ef older/usr/bin/gpufs
		on_older -r gpufs; test -z "$(ls older/sbin)"

		make -C checkout deb ARCH=arm64; test "$(dpkg -f checkout/bin/gpufs_*_arm64.deb Architecture)" = arm64
	`).ok(t)
}

func TestGoInstallFromGit(t *testing.T) {
	result := onMachine(t, copyCheckout+`
		git -C checkout init -q; git -C checkout add .; git -C checkout -c user.name=test -c user.email=test@example.com commit -qm test
		# Go caches each version of a module, so every run uses a new version number.
		git -C checkout tag "v0.9.$(date +%s)"; git config -f gitconfig "url.file://$WORK/checkout.insteadOf" https://github.com/gpufs/gpufs
		cache=$(go env GOMODCACHE); mkdir cache cache/work
		mount -t overlay -o "lowerdir=$cache,upperdir=$(mktemp -dp cache),workdir=cache/work" none "$cache"
		# A new version means that every package is compiled again, and GOGC makes that faster.
		GOGC=400 GIT_CONFIG_GLOBAL=$WORK/gitconfig GOPRIVATE=github.com/gpufs GOBIN=/usr/local/bin go install github.com/gpufs/gpufs/cmd/gpufs@latest
		rm -rf checkout/.git; gpufs --version`+storeATree)
	require.Contains(t, result.ok(t), "gpufs version v0.9.")
}

// commandsIn returns the sh blocks of a page of the manual, except the block that would run these tests again.
func commandsIn(t *testing.T, page string) (script string) {
	text, err := os.ReadFile(filepath.Join("..", page))
	require.NoError(t, err)
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(string(text), -1) {
		if !strings.Contains(block[1], "scripts/test") {
			script += block[1]
		}
	}
	require.Contains(t, script, "gpufs stats")
	return script
}

// asNewcomer sets up a new user's home directory with some data in it. Go keeps using the caches in the real home.
const asNewcomer = copyCheckout + `
	export GOCACHE=$(go env GOCACHE) GOPATH=$(go env GOPATH) GOENV=$(go env GOENV) HOME=$WORK/home
	cp -R checkout/docs ~/data; cd checkout; sudo() { "$@"; }
`

func TestCommandsOfTheREADME(t *testing.T) {
	require.Contains(t, onMachine(t, asNewcomer+commandsIn(t, "README.md")).ok(t), "ratio")
}

func TestGettingStarted(t *testing.T) {
	result := onMachine(t, asNewcomer+commandsIn(t, "docs/getting-started.md")+`
		diff -r docs ~/data; fails test -e /usr/local/bin/gpufs; fails grep ' /mnt/x ' /proc/mounts /etc/fstab`)
	require.Contains(t, result.ok(t), "Removed")
}

func TestInstalledUnitPagesAndCompletions(t *testing.T) {
	result := onMachine(t, copyCheckout+`
		make -C checkout install PREFIX=/usr >&2
		for point in /mnt/x '/mnt/a b$c%d"e'; do
			test -z "$(systemd-analyze verify --man=false "$(systemd-escape --template=gpufs@.service --path "$point")" 2>&1)"
			for unit in service timer; do
				test -z "$(systemd-analyze verify --man=false "$(systemd-escape --template=gpufs-backup@.$unit --path "$point")" 2>&1)"
			done
		done
		for page in gpufs gpufs-import gpufs-snapshot-create mount.gpufs umount.fuse.gpufs; do man $page; done
		mkdir /mnt/x; mount -t gpufs gpufs /mnt/x; umount /mnt/x
		test -s /usr/share/gpufs/alerts.yml; test -s /usr/share/gpufs/dashboard.json
		bash -n /usr/share/bash-completion/completions/gpufs; gpufs __complete mount -o ro,
		make -C checkout uninstall PREFIX=/usr >&2; test -z "$(find .layers/usr -name '*gpufs*' ! -type c)"
	`)
	for _, want := range []string{"--dry-run", "gpufs snapshot create MOUNTPOINT [NAME]", "/etc/fstab", "ro,max_size="} {
		require.Contains(t, result.ok(t), want)
	}
}
