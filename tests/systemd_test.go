package tests

import "testing"

// The container is a new Debian 12, without a network. Its one job is testdata/under-systemd.sh, after which it powers off.
func TestPackageUnderSystemd(t *testing.T) {
	if !thorough {
		t.Skip("this downloads and builds for some minutes; set GPUFS_THOROUGH=1")
	}
	onMachine(t, copyCheckout+`
		debootstrap --variant=minbase --include=systemd-sysv,systemd-container,dbus,fuse3,procps,python3 bookworm root
		mkdir root/in release; git -C "$CHECKOUT" archive `+releasedCommit+` | tar -C release -x
		make -C release deb; cp release/bin/gpufs_*.deb root/in/0.deb
		make -C checkout deb; dpkg-deb -R checkout/bin/gpufs_*.deb unpacked
		for version in 1 2; do
			sed -i "s/^Version:.*/Version: $version/" unpacked/DEBIAN/control; dpkg-deb -Znone -b unpacked root/in/$version.deb
			cp "$BINARY" unpacked/usr/bin/gpufs
		done
		cp checkout/tests/testdata/under-systemd.sh root/in
		printf '%s\n' [Unit] After=multi-user.target SuccessAction=poweroff FailureAction=poweroff [Service] Type=oneshot \
			'ExecStart=bash /in/under-systemd.sh' StandardOutput=file:/output > root/etc/systemd/system/check.service

		mount -t tmpfs none /run; mount -t cgroup2 none /sys/fs/cgroup
		group=$(mktemp -d "/sys/fs/cgroup$(sed -n 's/^0:://p' /proc/self/cgroup)/gpufs-test.XXXXXX")
		trap 'find "$group" -depth -type d -delete' EXIT
		(
			echo 0 > "$group/cgroup.procs"; libraries=$(echo "$WORK"/root/usr/lib/*-linux-gnu)
			SYSTEMD_NSPAWN_UNIFIED_HIERARCHY=1 LD_LIBRARY_PATH=$libraries/systemd:$libraries exec timeout 900 root/usr/bin/systemd-nspawn \
				--directory root --boot --register=no --keep-unit --private-network --link-journal=no --console=pipe --bind=/dev/fuse \
				systemd.wants=check.service
		)
		cat root/output; test -e root/passed
	`).ok(t)
}
