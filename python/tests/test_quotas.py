"""Saves that meet a quota."""

import errno
import os

import pytest

import gpufs
import rig
import samples
from rig import BLOCK
from samples import assert_same


def test_a_save_past_a_quota_leaves_the_old_file(new_mount, device):
    mount = new_mount()
    old, large = {"a": samples.gaussian(99, device=device)}, {"a": samples.gaussian(6 * BLOCK, device=device)}
    gpufs.torch.save_file(old, mount / "file")
    rig.command("quota", "set", mount.path, f"--size={8 * BLOCK}")
    for save in (gpufs.torch.save_file, gpufs.torch.save):
        with pytest.raises(OSError, match=r"Disk quota exceeded; .*have the quota raised.*/file'"):
            save(large, mount / "file")
    assert gpufs.torch.async_save_file(large, mount / "file").exception().errno == errno.EDQUOT
    assert os.listdir(mount.path) == ["file"]
    assert_same(gpufs.torch.load_file(mount / "file", device), old)
    rig.write(mount / "fits", rig.weights(7 * BLOCK))
    rig.command("fsck", mount.path)


def test_a_save_does_without_a_base_that_the_quota_has_no_room_for(new_mount):
    mount, data = new_mount(), rig.weights(8 * BLOCK)
    rig.write(mount / "base", data)
    rig.command("quota", "set", mount.path, f"--size={17 * BLOCK}")
    gpufs.write(mount / "new", rig.to_gpu(data), base=mount / "base")
    transfer = gpufs.last_transfer()
    assert (transfer.direct, transfer.bytes, transfer.deltas) == (True, len(data), 0)
    assert "quota" in transfer.delta_reason
    assert (mount / "new").read_bytes() == data.tobytes()


@pytest.mark.skipif(os.geteuid() != 0, reason="this needs root")
def test_a_file_does_not_change_hands_because_its_owner_is_at_a_limit(new_mount):
    mount = new_mount()
    (mount / "file").write_bytes(b"old")
    os.chown(mount / "file", 1234, 1234)
    rig.command("quota", "set", mount.path, "--user=1234", "--files=1")
    with pytest.raises(OSError, match="Disk quota exceeded"):
        rig.write(mount / "file", rig.weights(BLOCK))
    assert ((mount / "file").stat().st_uid, (mount / "file").read_bytes()) == (1234, b"old")
