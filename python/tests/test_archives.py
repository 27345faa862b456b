"""gpufs.torch.save and load, beside torch.save and torch.load."""

import collections
import io
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as some

import gpufs
import rig
import samples
from gpufs import _zip
from gpufs._frame import Frame
from samples import assert_same

CPU = torch.device("cpu")


def nested(device):
    tensors = samples.packed(device)
    return {"model": collections.OrderedDict(tensors), "views": [samples.views(device), (1, "two", None)], "step": 7}


def test_our_file_is_that_of_torch_save(shared, device):
    state, theirs = nested(device), io.BytesIO()
    torch.save(state, theirs)
    gpufs.torch.save(state, shared / "ours")
    rig.assert_direct()
    with zipfile.ZipFile(shared / "ours") as ours, zipfile.ZipFile(theirs) as stock:
        assert ours.testzip() is None
        assert [(r.filename, r.header_offset) for r in ours.infolist()] == [
            (r.filename, r.header_offset) for r in stock.infolist()
        ]
        last = max(record.header_offset for record in stock.infolist())  # the serialization id
    assert (shared / "ours").read_bytes()[:last] == theirs.getvalue()[:last]
    for mmap in (False, True):
        assert_same(torch.load(shared / "ours", mmap=mmap), state)


def test_we_read_those_of_torch_save(shared, device):
    state = nested(device)
    with (shared / "theirs").open("wb") as file:
        torch.save(state, file)
        os.fsync(file.fileno())
    got = gpufs.torch.load(shared / "theirs")
    rig.assert_direct()
    assert_same(got, state)
    views = got["views"][0]
    assert views["tied"] is views["base"]
    assert views["transposed"].data_ptr() == views["base"].data_ptr()
    assert views["parameter"].requires_grad


def test_map_location(shared, device):
    state = nested(device)
    gpufs.torch.save(state, shared / "file")
    for location in (device, device.type, {"cpu": str(device)}):
        assert_same(gpufs.torch.load(shared / "file", location), state, device=device)
        rig.assert_direct()
    for location in ("cpu", lambda storage, _: storage):
        assert_same(gpufs.torch.load(shared / "file", map_location=location), state, device=CPU)
    assert "function" in gpufs.last_transfer().reason
    assert gpufs.torch.load(shared / "file", "meta")["model"]["large"].is_meta
    with pytest.raises(RuntimeError, match="CUDA"):
        gpufs.torch.load(shared / "file", "cuda:99")


class Summing:
    """Looks at its tensor while it is unpickled."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __setstate__(self, state):
        self.sum = state["tensor"].sum().item()


@pytest.mark.parametrize("protocol", [2, 5])
def test_objects_that_read_their_data_while_they_are_unpickled(shared, device, protocol):
    dense = samples.gaussian(40, 40, device=device, dtype=torch.float32).relu()
    quantized = torch.quantize_per_channel(
        dense.cpu(), torch.rand(40) + 0.01, torch.zeros(40, dtype=torch.long), 0, torch.qint8
    )
    state = [Summing(torch.arange(100, device=device)), dense.to_sparse(), quantized, torch.nn.Linear(3, 3).to(device)]
    gpufs.torch.save([*state, np.arange(3)], shared / "file", pickle_protocol=protocol)
    for load in (torch.load, gpufs.torch.load):
        summing, sparse, small, module, array = load(shared / "file", weights_only=False)
        assert summing.sum == 4950
        assert_same([sparse.to_dense(), small.dequantize(), module.weight], [dense, quantized.dequantize(), state[3].weight])
        assert array.tolist() == [0, 1, 2]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_load_runs_no_code_unless_it_is_told_to(shared, folder, device, monkeypatch):
    gpufs.torch.save([torch.ones(3, device=device), Trap(folder / "sprung")], shared / "trap")
    with pytest.raises(pickle.UnpicklingError, match="Weights only load failed"):
        gpufs.torch.load(shared / "trap")
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(pickle.UnpicklingError):
        gpufs.torch.load(shared / "trap", weights_only=False)
    assert not (folder / "sprung").exists()


class Reducing:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_crafted_pickles_neither_see_nor_write_other_memory(shared, device):
    torch.save([Reducing(bytearray, torch.full((9,), 7, dtype=torch.uint8, device=device))], shared / "crafted")
    assert gpufs.torch.load(shared / "crafted") == [bytearray([7] * 9)]
    storage = torch.ones(9, device=device).storage()
    torch.save(Reducing(torch._utils._rebuild_tensor_v2, storage, 0, (1 << 20,), (1,), False, {}), shared / "crafted")
    with pytest.raises((gpufs.FormatError, RuntimeError), match=r"larger than data/0|out of bounds"):
        gpufs.torch.load(shared / "crafted")


def test_mistaken_paths(shared):
    gpufs.torch.save_file({"a": torch.ones(3)}, shared / "other-format")
    with pytest.raises(pickle.UnpicklingError, match="is a safetensors file"):
        gpufs.torch.load(shared / "other-format")
    with pytest.raises(IsADirectoryError):
        gpufs.torch.save(1, shared)


def test_skipping_data_is_left_to_pytorch(shared, device):
    with torch.serialization.skip_data():
        gpufs.torch.save(torch.ones(99, device=device), shared / "skipped")
    assert not gpufs.torch.load(shared / "skipped").any()


def test_what_only_pytorch_can_do_is_left_to_it(shared, device):
    state, stream = {"a": samples.gaussian(9, device=device)}, io.BytesIO()
    gpufs.torch.save(state, stream)
    assert_same(gpufs.torch.load(io.BytesIO(stream.getvalue())), state)
    gpufs.torch.save(state, "/dev/null")
    assert "not the path of a regular file" in gpufs.last_transfer().reason
    gpufs.torch.save(state, shared / "old", _use_new_zipfile_serialization=False)
    assert_same(gpufs.torch.load(shared / "old"), state)
    assert "not a ZIP file" in gpufs.last_transfer().reason
    with zipfile.ZipFile(stream) as stored, zipfile.ZipFile(shared / "deflated", "w", zipfile.ZIP_DEFLATED) as deflated:
        for name in stored.namelist():
            deflated.writestr(name, stored.read(name))
    assert_same(gpufs.torch.load(shared / "deflated"), state)
    assert "compressed records" in gpufs.last_transfer().reason
    with pytest.raises(FileNotFoundError):
        gpufs.torch.load(shared / "missing")


def test_an_object_that_cannot_be_pickled_leaves_the_old_file(shared):
    gpufs.torch.save(1, shared / "kept")
    with pytest.raises((AttributeError, pickle.PicklingError)):
        gpufs.torch.save(lambda: 2, shared / "kept")
    assert torch.load(shared / "kept") == 1
    stream = io.BytesIO()
    torch.save(torch.ones(3), stream)
    assert torch.load(io.BytesIO(stream.getvalue())).tolist() == [1, 1, 1], "torch.save must not go on skipping data"


def test_frame_of_a_file_over_4_gib():
    """No data is touched. test_machine.py saves such a file on a GPU."""
    frame = Frame([torch.empty(size, dtype=torch.uint8) for size in (3, (4 << 30) + 1, 5)])
    pieces = {e.offset: bytes(next(iter(e.pieces(0, e.length))).owner) for e in frame.extents(0, [11, 22, 33])}

    def read_at(offset, length):
        start = max(start for start in pieces if start <= offset)
        return pieces[start][offset - start :][:length]

    archive = _zip.Archive(read_at, frame.size)
    assert [(record.file_size, record.CRC) for record in archive.storages.values()] == [
        (3, 11),
        ((4 << 30) + 1, 22),
        (5, 33),
    ]
    assert [archive.data_offset(name) for name in archive.storages] == frame.gaps


@pytest.fixture(scope="module")
def small_archive():
    stream = io.BytesIO()
    torch.save({"a": torch.arange(5), "b": torch.ones(3)}, stream)
    return stream.getvalue()


@settings(max_examples=400)
@given(some.lists(some.tuples(some.integers(0, 10_000), some.integers(0, 255)), min_size=1, max_size=3))
@pytest.mark.filterwarnings("ignore")
def test_fuzzed_archives_load_as_in_torch_load(scratch, small_archive, changes):
    contents = bytearray(small_archive)
    for position, byte in changes:
        contents[position % len(contents)] = byte
    (scratch / "fuzzed").write_bytes(contents)

    def outcome(load):
        try:
            return load(scratch / "fuzzed", "cpu")
        except Exception:
            return "refused"

    assert_same(outcome(gpufs.torch.load), outcome(torch.load))
