"""Direct transfers on an encrypted mount. With GPUFS_STORE=encrypted, the other modules use such mounts too."""

import numpy as np
import pytest
import safetensors.torch as stock

import gpufs
import gpufs.torch
import rig
import samples
from rig import BLOCK
from samples import assert_same

SIZE = 5 * BLOCK + 9002


@pytest.fixture
def mount(new_mount):
    return new_mount(encrypted=True)


def test_tensors_are_saved_and_loaded_directly(mount, device):
    tensors = {"weights": samples.gaussian(301, 457, device=device), "noise": samples.noise(3 * BLOCK, device)}
    gpufs.torch.save_file(tensors, mount / "ours.safetensors")
    rig.assert_direct()
    stock.save_file(tensors, mount / "stock.safetensors")
    mount.remount()
    for name in ("ours.safetensors", "stock.safetensors"):
        assert_same(gpufs.torch.load_file(mount / name, device), tensors)
        rig.assert_direct()
    assert_same(stock.load_file(mount / "ours.safetensors", str(device)), tensors)


def test_deltas_work_and_no_block_is_stored_in_clear(mount):
    old = np.random.default_rng(0).integers(0, 256, SIZE, np.uint8)
    new = old ^ (np.arange(SIZE) % 64 == 0)
    rig.write(mount / "old", old)
    gpufs.write(mount / "new", rig.to_gpu(new), base=mount / "old")
    assert gpufs.last_transfer().deltas
    mount.remount()
    assert rig.read(mount / "new", SIZE) == (mount / "new").read_bytes() == new.tobytes()
    stored = b"".join(path.read_bytes() for path in (mount.store / "segments").iterdir())
    assert len(stored) > SIZE
    assert not any(old[at : at + 16].tobytes() in stored for at in range(99, SIZE, BLOCK))


def test_a_changed_byte_fails_only_the_loads_of_its_block(mount):
    data = np.random.default_rng(1).integers(0, 256, 3 * BLOCK, np.uint8)
    rig.write(mount / "file", data)
    mount.unmount()
    (segment,) = (mount.store / "segments").iterdir()
    stored = bytearray(segment.read_bytes())
    stored[BLOCK + BLOCK // 2] ^= 1
    segment.write_bytes(stored)
    mount.mount()
    with pytest.raises(gpufs.DamagedError, match="file"):
        rig.read(mount / "file", len(data))
    for at in (0, 2 * BLOCK):
        assert rig.read(mount / "file", BLOCK, at) == data[at : at + BLOCK].tobytes()
