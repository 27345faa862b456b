# TestPackageUnderSystemd runs this in a booted container. /in has the first release as 0.deb, and two builds as 1.deb and 2.deb.
set -euxo pipefail
fails() { if "$@"; then echo "this has not failed: $*" >&2; exit 1; fi; }
pid() { gpufs stats "$1" --json | sed -n 's/.*"pid": \(.*\),/\1/p'; }
as_user=(setpriv --reuid user --regid user --clear-groups env HOME=/home/user)
points=(/mnt/x /mnt/y /home/user/m)

# The writer keeps a file, a mapping and its working directory until its input ends, and then checks what it has written.
writer='
import mmap, os, select, sys
os.chdir(sys.argv[1])
with open("file", "wb+", buffering=0) as file, open("map", "wb+") as mapped:
    mapped.truncate(4096); memory = mmap.mmap(mapped.fileno(), 4096); count = 0
    print(flush=True)
    while not count or not select.select([0], [], [], 0.002)[0]:
        file.write(b"%7d\n" % count); memory[:8] = b"%7d\n" % count; os.mkdir("d"); os.rmdir("d"); count += 1
        if count % 50 == 0: memory.flush()
    memory.close(); os.fsync(file); os.fsync(mapped)
    for each in file, mapped: os.posix_fadvise(each.fileno(), 0, 0, os.POSIX_FADV_DONTNEED); each.seek(0)
    assert file.read() == b"".join(b"%7d\n" % i for i in range(count)) and int(mapped.read(8)) == count - 1'
start_writers() {
	mkfifo /run/input /run/ready; exec 8<> /run/input 9<> /run/ready; writers=()
	for point in "${points[@]}"; do
		user=(); [[ $point != /home/* ]] || user=("${as_user[@]}")
		"${user[@]}" python3 -c "$writer" "$point" < /run/input >&9 8>&- & writers+=($!); read -rt 120 -u 9
	done
	rm /run/input /run/ready
}
check_writers() { exec 8>&-; for each in "${writers[@]}"; do wait "$each"; done; }
mount_all() { systemctl start gpufs@mnt-x mnt-y.mount; "${as_user[@]}" gpufs mount /home/user/store /home/user/m; }
unmount_all() { systemctl stop gpufs@mnt-x mnt-y.mount; "${as_user[@]}" gpufs unmount /home/user/m; fails grep fuse.gpufs /proc/mounts; }
all_run_the_installed_binary() {
	# Each mount has two processes. The old daemons may still be exiting.
	timeout 60 sh -c 'until test "$(pgrep -cx gpufs)" = 6; do sleep 0.1; done'
	for each in $(pgrep -x gpufs); do test "/proc/$each/exe" -ef /usr/bin/gpufs; done
}

useradd -m user; "${as_user[@]}" mkdir /home/user/m; echo '/var/y /mnt/y gpufs nofail 0 0' > /etc/fstab
dpkg -i /in/0.deb; systemctl daemon-reload; mount_all; start_writers
dpkg -i /in/1.deb 2> /run/messages; test "$(grep -c 'is too old' /run/messages)" = 3
fails systemctl reload gpufs@mnt-x; check_writers; unmount_all

mount_all; start_writers; main=$(systemctl show -P MainPID gpufs@mnt-x)
mkdir /etc/systemd/system/gpufs@mnt-x.service.d
reload_with() {
	printf '[Service]\nEnvironment=OPTIONS=%s\n' "$1" > /etc/systemd/system/gpufs@mnt-x.service.d/options.conf
	systemctl daemon-reload; systemctl reload gpufs@mnt-x
}
fails reload_with turbo; reload_with codec=lz4; gpufs stats /mnt/x | grep '^engine.*lz4'
mount -o remount,codec=lz4 /mnt/y; gpufs stats /mnt/y | grep '^engine.*lz4'
killed=$(pid /mnt/x); kill -9 "$killed" "$(pid /mnt/y)"; systemctl reload gpufs@mnt-x mnt-y.mount
journalctl --sync; $(gpufs stats /mnt/x | sed -n 's/^log.*: //p') | grep "pid $killed: it was ended by SIGKILL"
dpkg -i /in/2.deb; all_run_the_installed_binary
dpkg -r gpufs; dpkg -i /in/1.deb; all_run_the_installed_binary
test "$(systemctl show -P MainPID gpufs@mnt-x)" = "$main"; check_writers; unmount_all

# A stop detaches a mount that is in use, and keeps what was written without fsync.
systemctl start gpufs@mnt-x; exec 7> /mnt/x/open; echo kept >&7; systemctl stop gpufs@mnt-x; exec 7>&- || true
test "$(systemctl show -P Result gpufs@mnt-x)" = success
for store in /var/lib/gpufs/x-* /var/y; do gpufs fsck "$store"; done
systemctl start gpufs@mnt-x; grep kept /mnt/x/open

# The timer makes a backup, and the service refuses to guess how many copies to keep.
mkdir -p /etc/gpufs/backup /etc/systemd/system/gpufs-backup@mnt-x.timer.d; echo 'TARGET=/var/a backup' > /etc/gpufs/backup/mnt-x.conf
fails systemctl start gpufs-backup@mnt-x; fails test -e '/var/a backup'; echo KEEP=3 >> /etc/gpufs/backup/mnt-x.conf
printf '%s\n' [Timer] OnActiveSec=1 AccuracySec=1 RandomizedDelaySec=0 > /etc/systemd/system/gpufs-backup@mnt-x.timer.d/soon.conf
systemctl daemon-reload; systemctl enable --now gpufs-backup@mnt-x.timer
timeout 120 sh -c 'until gpufs stats /mnt/x | grep ^backup; do sleep 0.5; done'
gpufs snapshot list '/var/a backup' | grep ^copy-

# At shutdown, a service that is ordered after the unit still has the mount, although it has nothing open there.
systemd-run -r -p Requires=gpufs@mnt-x.service -p After=gpufs@mnt-x.service \
	-p 'ExecStop=/bin/sh -c "sleep 2; mountpoint /mnt/x && touch /passed"' true
