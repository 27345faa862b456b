"""Other users, containers, other processes, and the other features of a mount."""

import os
import shutil
import subprocess

import pytest

import gpufs
import rig
from rig import BLOCK

SIZE = 5 * BLOCK + 3
ROUND_TRIP = f"""
    def round_trip(path, seed=0):
        data = rig.weights({SIZE}, seed)
        rig.write(path, data)
        assert rig.read(path, len(data)) == data.tobytes()
"""


@pytest.mark.root
def test_another_user_gets_what_the_permissions_allow(mount):
    rig.write(mount / "secret", rig.weights(SIZE))
    (mount / "secret").chmod(0o600)
    mount.path.chmod(0o1777)
    code = f"""{ROUND_TRIP}
    import pytest
    round_trip("first")  # everything is imported while that is still allowed
    os.setgroups([]), os.setgid(65534), os.setuid(65534)
    round_trip("theirs")
    os.chmod("theirs", 0o444)
    for call, path in ((gpufs.read_into, "secret"), (gpufs.write, "secret"), (gpufs.write, "theirs")):
        with pytest.raises(PermissionError, match=path):
            call(path, rig.to_gpu(rig.weights(9)))
    """
    rig.run(rig.python(code), cwd=mount.path)
    assert (mount / "theirs").stat().st_uid == 65534
    assert (mount / "theirs").read_bytes() == rig.weights(SIZE).tobytes()


@pytest.mark.root
def test_an_ordinary_users_own_mount(folder):
    """The daemon has no privileges here. It reaches the memory of its own user's programs, and of nobody else's."""
    os.chown(folder, 65534, 65534)
    shutil.copy(os.environ["GPUFS_BINARY"], folder / "gpufs")
    # Distributions let everyone open the FUSE device, and containers often do not. The namespace gets its own.
    enter = """
        mkdir etc; mount -t tmpfs none etc; mknod -m 666 etc/fuse c 10 229; echo user_allow_other > etc/fuse.conf
        mount --bind etc/fuse /dev/fuse; mount --bind etc/fuse.conf /etc/fuse.conf
        as_user() { setpriv --reuid 65534 --regid 65534 --clear-groups env HOME="$PWD" "$@"; }
        as_user mkdir mnt; as_user ./gpufs mount -o engine=cpu,allow_other store mnt
        trap 'as_user ./gpufs unmount mnt' EXIT
        "$@"
    """
    code = f"""{ROUND_TRIP}
    import ctypes
    data = rig.weights({SIZE}, 1)
    gpufs.write("mnt/roots", rig.to_gpu(data))
    assert "cannot reach" in gpufs.last_transfer().reason
    gpufs._kernels._modules()  # everything is imported while that is still allowed
    os.setgroups([]), os.setgid(65534), os.setuid(65534)
    ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)  # PR_SET_DUMPABLE, as if that user had started the program
    round_trip("mnt/own")
    """
    rig.run(rig.python(code, prefix=["unshare", "--mount", "sh", "-ec", enter, "-"]), cwd=folder)


@pytest.mark.root
def test_a_container_with_only_a_bind_mount(mount, folder):
    (mount / "part").mkdir()
    (folder / "inside").mkdir()
    enter = f'mount --bind {mount / "part"} inside; umount {mount.path}; mount -t tmpfs none {mount.store}; exec "$@"'
    prefix = ["unshare", "--mount", "--pid", "--net", "--ipc", "--fork", "--mount-proc", "sh", "-ec", enter, "-"]
    rig.run(rig.python(ROUND_TRIP + "\n    round_trip(sys.argv[1])", "inside/file", prefix=prefix), cwd=folder)
    assert (mount / "part" / "file").read_bytes() == rig.weights(SIZE).tobytes()


def test_several_processes_at_once(mount):
    rig.write(mount / "common", rig.weights(SIZE, 9))
    code = f"""{ROUND_TRIP}
    round_trip(sys.argv[1], int(sys.argv[1]))
    assert rig.read("common", {SIZE}) == rig.weights({SIZE}, 9).tobytes()
    rig.write("contested", rig.weights({SIZE}, int(sys.argv[1])))
    """
    children = [subprocess.Popen(rig.python(code, seed), cwd=mount.path) for seed in range(3)]
    assert [child.wait() for child in children] == [0, 0, 0]
    assert (mount / "contested").read_bytes() in [rig.weights(SIZE, seed).tobytes() for seed in range(3)]


def test_after_a_fork(mount):
    """The parent has used its threads and slots. A child can use a real GPU only if the parent has not."""
    code = f"""{ROUND_TRIP}
    gpufs.write("before", rig.weights({SIZE}))
    if rig.simulated():
        round_trip("before")
    children = []
    for seed in (1, 2):
        if not (pid := os.fork()):
            round_trip(str(seed), seed)
            os._exit(0)
        children.append(pid)
    round_trip("parent", 3)
    assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0]
    if not (pid := os.fork()):
        gpufs.write("late", rig.weights({SIZE}))
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0
    round_trip("parent", 4)
    """
    rig.run(rig.python(code), cwd=mount.path)
    assert (mount / "late").read_bytes() == rig.weights(SIZE).tobytes()


def test_snapshots_clones_dedup_recompress_copy_and_export(new_mount, folder):
    mount, old, new = new_mount(), rig.weights(SIZE, 1), rig.weights(SIZE, 2)
    rig.write(mount / "file", old)
    rig.command("snapshot", "create", mount.path, "one")
    rig.write(mount / "file", new)
    rig.write(mount / "twin", new)
    rig.command("clone", mount / "file", mount / "clone")
    assert rig.read(mount / ".snapshots/one/file", SIZE) == old.tobytes()
    with pytest.raises(OSError, match="Read-only"):
        gpufs.write(mount / ".snapshots/one/file", rig.to_gpu(new))
    before = mount.stats()["stored_bytes"]
    rig.command("dedup", mount.path)
    assert mount.stats()["stored_bytes"] == pytest.approx(before * 2 / 3, rel=0.01)
    rig.command("copy", mount.path, folder / "backup")
    key = ["--key-file", mount.path.with_suffix(".key")] if rig.ALL_ENCRYPTED else []
    rig.command("export", folder / "backup", folder / "exported", *key)
    assert (folder / "exported" / "clone").read_bytes() == new.tobytes()
    assert rig.read(new_mount("ro", store=folder / "backup") / "twin", SIZE) == new.tobytes()
    rig.command("recompress", mount.path)
    assert rig.read(mount / "clone", SIZE) == new.tobytes()
    rig.command("fsck", mount.path)


def test_a_store_in_s3_and_its_follower(bucket, new_mount, folder):
    data = rig.weights(SIZE)
    writer = new_mount(f"cache_dir={folder}/writer", store=bucket)
    rig.write(writer / "file", data)
    tuned = data.copy()
    tuned[::20] ^= 1
    gpufs.write(writer / "tuned", rig.to_gpu(tuned), base=writer / "file")
    follower = new_mount("ro", f"cache_dir={folder}/follower", store=bucket)
    for mount in (writer, follower):
        assert rig.read(mount / "file", SIZE) == data.tobytes()
        assert gpufs.last_transfer().stored_bytes < SIZE / 1.4
        assert rig.read(mount / "tuned", SIZE) == (mount / "tuned").read_bytes() == tuned.tobytes()
        assert gpufs.last_transfer().deltas >= SIZE // BLOCK
    assert sorted(os.listdir(follower.path)) == ["file", "tuned"]
