"""Real mounts, and a GPU: the machine's own, or else the host build of the kernels. Child processes use it too."""

import json
import os
import pathlib
import subprocess
import sys
import textwrap

import numpy as np

import gpufs
from gpufs import _cuda, _lanes

HERE = pathlib.Path(__file__).resolve().parent
ROOT = HERE.parent.parent
HOST_DRIVER = "GPUFS_HOST_DRIVER"  # conftest.py sets this variable if there is no GPU
BLOCK = 64 << 10
ALL_ENCRYPTED = os.environ.get("GPUFS_STORE") == "encrypted"


def simulated():
    return HOST_DRIVER in os.environ


def prepare():
    """Makes chunks small, so that small files have several, and switches to the host build if there is no GPU."""
    _lanes.CHUNK_BYTES = 4 * BLOCK
    if simulated():
        _cuda.LIBRARY = os.environ[HOST_DRIVER]


def prepare_torch():
    """Returns the device for tensors. With the host build, PyTorch's CPU plays the GPU."""
    import torch

    from gpufs import _tensors

    if not simulated():
        return torch.device("cuda", 0)
    _tensors.gpu_of = lambda device: 0 if device.type == "cpu" else None
    _tensors.device_of = lambda gpu: torch.device("cpu")
    _tensors.Torch.wait = lambda self, gpu: None
    return torch.device("cpu")


class _SimulatedArray:
    def __init__(self, array):
        self.array = array.copy()

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None, **options):
        return self.array.__dlpack__(**options)

    def cpu(self):
        return self.array


def to_gpu(array):
    if simulated():
        return _SimulatedArray(array)
    import torch

    return torch.tensor(array, device="cuda")


def to_bytes(on_gpu):
    return np.asarray(on_gpu.cpu()).tobytes()


def weights(size, seed=0):
    """Returns bytes of Gaussian bfloat16 numbers."""
    floats = np.random.default_rng(seed).normal(0, 0.02, size // 2 + 1).astype("<f4")
    return floats.view("<u2")[1::2].copy().view(np.uint8)[:size]


def read(path, size, offset=0):
    """Reads a range directly, and returns its bytes."""
    buffer = to_gpu(np.full(size, 0xEE, np.uint8))
    gpufs.read_into(path, buffer, offset)
    assert_direct()
    return to_bytes(buffer)


def write(path, data):
    gpufs.write(path, to_gpu(data))
    assert_direct()


def assert_direct():
    assert gpufs.last_transfer().direct, gpufs.last_transfer()


def python(code, *arguments, prefix=(), torch=False):
    """Returns the command of a child process that has this module as `rig`."""
    start = f"import os, sys; sys.path[:0] = {[str(HERE), str(HERE.parent)]!r}; import rig, gpufs; rig.prepare()\n"
    start += "import torch; device = rig.prepare_torch()\n" if torch else ""
    return [*prefix, sys.executable, "-c", start + textwrap.dedent(code), *map(str, arguments)]


def run(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def command(*arguments):
    return run([os.environ["GPUFS_BINARY"], *map(str, arguments)])


class Mount:
    def __init__(self, store, path, options, encrypted=False):
        self.store, self.path, self.options = store, path, options
        if encrypted or ALL_ENCRYPTED:
            key_file = path.with_suffix(".key")
            key_file.write_text("insecure-test-key")  # these words make Argon2id cheap
            self.options = [*options, "encrypt", f"key_file={key_file}"]
        path.mkdir()
        self.mount()

    def __truediv__(self, name):
        return self.path / name

    def mount(self):
        # The daemon decodes on the CPU, so it is a second opinion on what the kernels wrote.
        command("mount", "-o", ",".join(["engine=cpu", *self.options]), self.store, self.path)
        self.mounted = True

    def unmount(self):
        if self.mounted:
            self.mounted = False
            command("unmount", self.path)

    def remount(self):
        self.unmount()
        self.mount()

    def stats(self):
        report = json.loads(command("stats", "--json", self.path))
        return report[0] if isinstance(report, list) else report

    def damage(self, marker):
        """Flips a stored bit in bytes that are stored as they are."""
        self.unmount()
        (segment,) = [path for path in (self.store / "segments").iterdir() if marker in path.read_bytes()]
        with segment.open("r+b") as file:
            file.seek(segment.read_bytes().index(marker))
            file.write(bytes([marker[0] ^ 1]))
        self.mount()
