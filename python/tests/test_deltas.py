"""Saves against a base, and loads of deltas."""

import errno
import os
import shutil
import threading
import types

import numpy as np
import pytest
import safetensors.torch as stock
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as some

import gpufs
import rig
import samples
from gpufs import _borrowing, _buffers, _lanes, _matching, _outline, _saving, _workspace
from gpufs._frame import Frame
from gpufs._report import Tally
from rig import BLOCK
from samples import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an existing checkpoint")

SIZE = 5 * BLOCK + 9002


def model(device, step=0):
    """Returns a small model after some steps of fine-tuning. Its tensors start and end inside blocks."""
    shapes = {"embedding": (301, 257), "layer.weight": (199, 403), "layer.bias": (403,), "frozen": (211, 331)}
    tensors = {}
    for seed, (name, shape) in enumerate(shapes.items()):
        weights = samples.gaussian(*shape, device="cpu", seed=seed, dtype=torch.float32)
        for taken in range(step if name != "frozen" else 0):
            weights += samples.gaussian(*shape, device="cpu", seed=100 * taken + seed + 50, dtype=torch.float32) / 200
        tensors[name] = weights.to(device, torch.bfloat16)
    return tensors


def tuned(step):
    """Returns the bytes of weights, some of which change a little in each step."""
    data = rig.weights(SIZE).copy()
    for taken in range(step):
        data[::2] ^= np.random.default_rng(taken).random(SIZE // 2) < 0.1
    return data


def write_chain(folder, steps):
    rig.write(folder / "0", tuned(0))
    for step in range(1, steps + 1):
        gpufs.write(folder / str(step), rig.to_gpu(tuned(step)), base=folder / str(step - 1))
        assert_deltas()


def assert_deltas(transfer=None):
    transfer = transfer or gpufs.last_transfer()
    assert transfer.direct and transfer.deltas and not transfer.delta_reason, transfer


def assert_small(path):
    assert path.stat().st_blocks * 512 < path.stat().st_size / 3


def assert_reads(path, step, *, on_gpu=True):
    assert rig.read(path, SIZE) == path.read_bytes() == tuned(step).tobytes()
    if on_gpu:
        assert_deltas()
    else:
        assert not gpufs.last_transfer().deltas and "cannot open" in gpufs.last_transfer().delta_reason


def save_dcp(state, path, base=None):
    dcp.save(state, storage_writer=gpufs.dcp.Writer(path, base=base))


def save_shards(state, path):
    path.mkdir()
    for number, name in enumerate(state):
        stock.save_file({name: state[name]}, path / f"model-{number}.safetensors")


BASE_WRITERS = {
    "safetensors": stock.save_file,
    "shards": save_shards,
    "torch": lambda state, path: torch.save({"step": 1, "module": state}, path),
    "parameters": lambda state, path: gpufs.torch.save({k: torch.nn.Parameter(v) for k, v in state.items()}, path),
    "dcp": lambda state, path: dcp.save(state, checkpoint_id=path),
}


@pytest.mark.parametrize("kind", BASE_WRITERS)
def test_any_format_is_a_base_for_any_other(shared, device, kind):
    folder, new = shared / kind, model(device, 1)
    folder.mkdir()
    BASE_WRITERS[kind](model(device), folder / "base")

    gpufs.torch.async_save_file(new, folder / "new.safetensors", base=folder / "base").result()
    assert_small(folder / "new.safetensors")
    assert_same(stock.load_file(folder / "new.safetensors", str(device)), new)
    assert_same(gpufs.torch.load_file(folder / "new.safetensors", device), new)
    assert_deltas()

    state = {"module": new, "note": "text"}
    gpufs.torch.save(state, folder / "new.pt", base=folder / "base")
    assert_deltas()
    assert_small(folder / "new.pt")
    assert_same([torch.load(folder / "new.pt"), gpufs.torch.load(folder / "new.pt")], [state, state])
    assert_deltas()


def test_distributed_checkpoints_and_lightning(mount, device):
    save_dcp(model(device), mount / "old")
    # The last save replaces its own base.
    for step, base in ((1, "old"), (2, "new")):
        save_dcp(model(device, step), mount / "new", mount / base)
        assert_deltas()
        assert_small(*(mount / "new").glob("*.distcp"))
        for reader in (dcp.FileSystemReader, gpufs.dcp.Reader):
            got = {name: torch.zeros_like(tensor) for name, tensor in model(device).items()}
            dcp.load(got, storage_reader=reader(mount / "new"))
            assert_same(got, model(device, step))
    gpufs.lightning.CheckpointIO(base=mount / "old").save_checkpoint({"state_dict": model(device, 1)}, mount / "ckpt")
    assert_deltas()
    assert_same(torch.load(mount / "ckpt"), {"state_dict": model(device, 1)})
    rig.command("fsck", mount.path)


def test_only_tensors_of_the_same_type_and_shape_are_paired(shared, device):
    old = samples.gaussian(8, 6, 4, 2, device=device)
    last = old.contiguous(memory_format=torch.channels_last)
    base = {"same": old, "shape": old.view(6, 8, 4, 2), "type": old.half(), "order": last, "both": last, "rows": old[2:]}
    new = dict.fromkeys(base, old) | {"both": last, "rows": old[2:].clone(), "extra": old}
    base["fp8"] = new["fp8"] = old.to(torch.float8_e4m3fn)
    torch.save(base, shared / "pairs")
    frame = Frame({name: tensor.clone() for name, tensor in new.items()})
    placed = _matching.of_frame(frame)
    with _matching.base_for(shared / "pairs", lambda: placed, Tally()) as opened:
        found = {span.offset: span.file.read(span.base_offset, span.length) for span in opened.match(opened)}
    paired = {tensor.name: found[tensor.offset] for tensor in placed if tensor.offset in found}
    assert paired.keys() == {"same", "both", "rows", "fp8"}
    assert all(paired[name] == samples.bits(new[name]) for name in ("same", "rows", "fp8"))


@pytest.mark.parametrize(("options", "room"), [((), _lanes.BASE_ROOM_BYTES), (("block_size=32K",), 0)])
def test_a_long_run_stays_shallow_and_loads_at_both_depths(new_mount, monkeypatch, options, room):
    """Without room for bases, chunks are served in parts."""
    # Slots outlive the test, so only workspaces are made smaller.
    monkeypatch.setattr(_workspace, "_lanes", types.SimpleNamespace(BASE_ROOM_BYTES=room))
    mount = new_mount(*options)
    write_chain(mount.path, 4)
    mount.remount()
    for step in range(1, 5):
        assert_small(mount / str(step))
        assert_reads(mount / str(step), step)
    assert rig.read(mount / "2", 3 * BLOCK, BLOCK + 1) == tuned(2)[BLOCK + 1 : 4 * BLOCK + 1].tobytes()
    # Steps 3 and 4 use the base of step 2, which is too deep itself.
    for name in "23":
        (mount / name).unlink()
    assert_reads(mount / "4", 4)
    (mount / "0").unlink()
    assert_reads(mount / "4", 4, on_gpu=False)
    gpufs.write(mount / "5", rig.to_gpu(tuned(5)), base=mount / "4")
    assert (mount / "5").read_bytes() == tuned(5).tobytes()
    rig.command("fsck", mount.path)


def test_a_load_copies_each_base_once_and_an_equal_file_costs_nothing(mount):
    write_chain(mount.path, 1)
    assert_reads(mount / "1", 1)
    on_disk = sum((mount / name).stat().st_blocks * 512 for name in "01")
    assert gpufs.last_transfer().stored_bytes == pytest.approx(on_disk, rel=0.02)
    gpufs.write(mount / "equal", rig.to_gpu(tuned(0)), base=mount / "0")
    assert gpufs.last_transfer().stored_bytes < 100
    assert_reads(mount / "equal", 0)


def test_deltas_that_the_daemon_made_are_decoded_on_the_gpu(mount, device):
    for step in range(3):
        stock.save_file(model(device, step), mount / str(step), metadata={"note": "x" * 1000 * step})
    for step in (1, 2):
        rig.command("delta", mount / str(step), "--base", mount / str(step - 1))
        assert_small(mount / str(step))
        assert_same(gpufs.torch.load_file(mount / str(step), device), model(device, step))
        assert_deltas()


def test_a_base_is_found_after_a_rename_and_in_a_snapshot(mount):
    write_chain(mount.path, 2)
    (mount / "far/away").mkdir(parents=True)
    (mount / "near").mkdir()
    for old, new in (("0", "far/away/b\udcffse"), ("2", "near/2")):
        (mount / old).rename(mount / new)
    assert_reads(mount / "near/2", 2)
    rig.command("snapshot", "create", mount.path, "kept")
    shutil.rmtree(mount / "far")
    assert_reads(mount / ".snapshots/kept/near/2", 2)
    gpufs.write(mount / "3", rig.to_gpu(tuned(3)), base=mount / ".snapshots/kept/1")
    assert_deltas()
    assert (mount / "3").read_bytes() == tuned(3).tobytes()


@pytest.mark.parametrize("codec", ["lz4", "zstd,filter=none", "none"])
def test_a_base_in_another_codec(mount, codec):
    """The daemon decodes a base that a client has compressed, unless it is floats."""
    (mount / "old").mkdir()
    rig.command("set", mount / "old", *f"codec={codec}".split(","))
    old, new = (np.tile(tuned(step)[: BLOCK // 2], 7) for step in (0, 1))
    rig.write(mount / "old/base", old)
    gpufs.write(mount / "new", rig.to_gpu(new), base=mount / "old/base")
    assert_deltas()
    assert rig.read(mount / "new", len(new)) == (mount / "new").read_bytes() == new.tobytes()
    assert_deltas()


def deepen(mount):
    """Makes a job turn the base into a delta of the greatest depth."""
    for name, step in (("root", 3), ("middle", 2)):
        (mount / name).write_bytes(tuned(step).tobytes())
    rig.command("delta", mount / "middle", "--base", mount / "root")
    rig.command("delta", mount / "0", "--base", mount / "middle")
    assert_small(mount / "0")


UPHEAVALS = {
    "overwritten": lambda mount: (mount / "0").write_bytes(rig.weights(SIZE, 9).tobytes()),
    "truncated": lambda mount: os.truncate(mount / "0", BLOCK + 1),
    "deleted": lambda mount: (mount / "0").unlink(),
    "deepened": deepen,
}


@pytest.mark.parametrize("upheaval", UPHEAVALS)
def test_whatever_happens_to_the_base_a_background_save_is_right(mount, monkeypatch, upheaval):
    rig.write(mount / "0", tuned(0))
    deliver, go = _saving._deliver, threading.Event()
    monkeypatch.setattr(_saving, "_deliver", lambda *arguments: (go.wait(60), deliver(*arguments)))
    extent, tally = _buffers._extent(rig.to_gpu(tuned(1)), 0, to_fill=False), Tally()
    with _borrowing.opened(mount / "0", lambda base: [_borrowing.Span(0, SIZE, base.open(base.path), 0)], tally) as base:
        saving = _saving.save_later(mount / "1", [extent], _buffers._Driver(), tally, base)
    try:
        UPHEAVALS[upheaval](mount)
        rig.command("compact", mount.path)
    finally:
        go.set()
    assert_deltas(saving.result())
    mount.remount()
    assert rig.read(mount / "1", SIZE) == (mount / "1").read_bytes() == tuned(1).tobytes()
    rig.command("fsck", mount.path)


def test_a_base_that_changes_during_the_save_or_is_the_path_itself(mount, monkeypatch):
    rig.write(mount / "file", tuned(0))
    for step in (1, 2, 3):
        gpufs.write(mount / "file", rig.to_gpu(tuned(step)), base=mount / "file")
        assert (mount / "file").read_bytes() == tuned(step).tobytes()
    rig.write(mount / "0", tuned(0))
    encode = _workspace.Workspace.encode
    monkeypatch.setattr(_workspace.Workspace, "encode", lambda *arguments: (os.truncate(mount / "0", 9), encode(*arguments)))
    gpufs.write(mount / "1", rig.to_gpu(tuned(1)), base=mount / "0")
    assert_deltas()
    assert (mount / "1").read_bytes() == tuned(1).tobytes()
    assert sorted(os.listdir(mount.path)) == ["0", "1", "file"]
    rig.command("fsck", mount.path)


@pytest.mark.plain
def test_damage_in_a_base(mount):
    old = np.random.default_rng(0).integers(0, 256, SIZE, np.uint8)
    new = old ^ (np.arange(SIZE) % 64 == 0)
    rig.write(mount / "old", old)
    gpufs.write(mount / "new", rig.to_gpu(new), base=mount / "old")
    assert_deltas()
    mount.damage(old[BLOCK + 99 : BLOCK + 115].tobytes())
    with pytest.raises(gpufs.DamagedError, match="new"):
        rig.read(mount / "new", SIZE)
    assert rig.read(mount / "new", 2 * BLOCK, 2 * BLOCK) == new[2 * BLOCK : 4 * BLOCK].tobytes()
    gpufs.write(mount / "later", rig.to_gpu(new), base=mount / "old")
    assert (mount / "later").read_bytes() == new.tobytes()


def test_a_full_disk_fails_the_save_and_keeps_nothing_of_the_base(new_mount):
    mount = new_mount("max_size=16M")
    rig.write(mount / "0", tuned(0))
    with pytest.raises(OSError, match="No space"):
        (mount / "filler").write_bytes(np.random.default_rng(0).bytes(20 << 20))
    with pytest.raises(OSError, match="free some space") as caught:
        gpufs.write(mount / "1", rig.to_gpu(np.tile(tuned(1), 8)), base=mount / "0")
    assert caught.value.errno == errno.ENOSPC and sorted(os.listdir(mount.path)) == ["0", "filler"]
    assert not [n for n in os.listdir("/proc/self/fd") if str(mount.path) in os.path.realpath(f"/proc/self/fd/{n}")]
    (mount / "filler").unlink()
    rig.command("compact", mount.path)
    gpufs.write(mount / "1", rig.to_gpu(tuned(1)), base=mount / "0")
    assert_reads(mount / "1", 1)
    rig.command("fsck", mount.path)


@pytest.mark.plain
def test_a_save_that_cannot_make_deltas_says_why(shared, new_mount, folder, device):
    old, new = model(device), model(device, 1)
    rig.run(["tar", "-xf", rig.ROOT / "tests/testdata/format-1.tar.gz", "-C", folder])
    plain = new_mount(store=folder / "folder")
    (shared / "lz4").mkdir()
    rig.command("set", shared / "lz4", "codec=lz4")
    for place in (shared, plain, folder):
        gpufs.torch.save_file(old, place / "base")
    gpufs.torch.save_file({"other": old["frozen"]}, shared / "unrelated")
    (shared / "text").write_text("no checkpoint")
    for target, base, reason in [
        (folder, folder / "base", "not on a gpufs mount"),
        (shared, folder / "base", "not on the same gpufs mount"),
        (shared, plain / "base", "not on the same gpufs mount"),
        (plain.path, plain / "base", "--enable deltas"),
        (shared / "lz4", shared / "base", "codec=zstd"),
        (shared, shared / "unrelated", "no tensor has the same name"),
        (shared, shared / "text", "neither a safetensors file nor"),
    ]:
        gpufs.torch.save_file(new, target / "new", base=base)
        assert reason in gpufs.last_transfer().delta_reason and not gpufs.last_transfer().deltas
        assert_same(stock.load_file(target / "new", str(device)), new)
    gpufs.write(shared / "new", b"on the host", base=shared / "base")
    assert "no data is on" in gpufs.last_transfer().delta_reason
    for target in (shared, folder):
        with pytest.raises(FileNotFoundError, match=r"cannot open the base.*missing"):
            gpufs.torch.async_save(new, target / "never", base=target / "missing")
        assert not (target / "never").exists()


@pytest.mark.root
def test_another_user_gets_only_the_bases_that_they_may_open(mount):
    write_chain(mount.path, 2)
    mount.path.chmod(0o1777)
    code = f"""
    import pytest
    def read(name):
        assert rig.read(name, {SIZE}) == open(name, "rb").read()
        return gpufs.last_transfer().deltas
    assert read("2")  # everything is imported while that is still allowed
    gpufs.write("warm", rig.to_gpu(rig.weights(9999)), base="0")
    os.seteuid(65534)
    assert read("2")
    os.seteuid(0), os.chmod("0", 0o600), os.seteuid(65534)
    assert not read("2") and not read("1")
    data = rig.np.fromfile("1", "u1")
    gpufs.write("theirs", rig.to_gpu(data), base="1")
    assert "cannot be opened" in gpufs.last_transfer().delta_reason and open("theirs", "rb").read() == data.tobytes()
    with pytest.raises(PermissionError, match="cannot open the base"):
        gpufs.write("theirs", rig.to_gpu(data), base="0")
    """
    rig.run(rig.python(code), cwd=mount.path)


@pytest.mark.root
def test_a_container_finds_the_bases_that_are_mounted_in_it(mount, folder):
    write_chain(mount.path, 2)
    for name in "012":
        (mount / f"part {name}").mkdir(), (folder / f"inside {name}").mkdir()
        (mount / name).rename(mount / f"part {name}/file")
    enter = f'for n in 0 1 2; do mount --bind "{mount.path}/part $n" "inside $n"; done; umount {mount.path}; exec "$@"'
    code = f"""
    for hidden in (False, True):
        assert rig.read("inside 2/file", {SIZE}) == open("inside 2/file", "rb").read()
        assert bool(gpufs.last_transfer().deltas) != hidden
        hidden or rig.run(["umount", "inside 0"])
    """
    prefix = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "sh", "-ec", enter, "-"]
    rig.run(rig.python(code, prefix=prefix), cwd=folder)


class Harmful:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_the_pickle_of_a_base_is_never_run(shared, folder, device):
    torch.save({"model": model(device), "trap": Harmful(folder / "ran")}, shared / "trap")
    gpufs.torch.save_file(model(device, 1), shared / "untrapped", base=shared / "trap")
    assert_deltas()
    assert not (folder / "ran").exists()


@settings(max_examples=150)
@given(some.lists(some.tuples(some.integers(0, 600), some.integers(0, 255)), max_size=4))
def test_a_mutated_base_gives_spans_or_a_format_error(shared, changes):
    state = {"a": torch.ones(3, 2), "b": [torch.nn.Parameter(torch.ones(4))]}
    path = shared.parent / "mutated"
    torch.save(state, path)
    data = bytearray(path.read_bytes())
    for at, byte in changes:
        data[at] = byte
    path.write_bytes(data)
    placed = _matching.of_frame(Frame(state))
    with _matching.base_for(path, lambda: placed, Tally()) as base:
        try:
            spans = base.match(base)
        except gpufs.FormatError:
            assert changes
        else:
            assert len(spans) == 2 or changes
            assert all(0 <= span.base_offset < 1 << 62 for span in spans)


@pytest.mark.parametrize("pickled", [b"\x96" + (1 << 40).to_bytes(8, "little"), b"\x82\x01.", b"c", b"(" * 99])
def test_a_malformed_pickle_is_refused(pickled):
    with pytest.raises(ValueError, match="malformed"):
        _outline.outline(pickled)


@pytest.mark.parametrize(
    "pickled",
    [
        pytest.param(b"})" + b"\x85" * 200_000 + b"Ns.", id="a key that is nested very deeply"),
        pytest.param(b"})" + b"q\0h\0\x86" * 64 + b"Ns.", id="a key with 2**64 parts"),
        pytest.param(b"ca\nb\nq\0(" + b"N" * 50_000 + b"tq\1(" + b"h\0h\1\x81" * 50_000 + b"t.", id="shared arguments"),
        pytest.param(b"X\0\0\x80\0" + b"k" * (8 << 20) + b"q\0(" + b"}h\0Ns" * 50_000 + b"t.", id="a long shared key"),
    ],
)
def test_a_pickle_costs_no_more_than_its_size(pickled):
    assert list(_outline.stand_ins(_outline.outline(pickled), "_rebuild")) == []


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_the_tensors_in_a_pickle_are_found_in_every_protocol(protocol):
    state = {"net": torch.nn.Linear(2, 2).state_dict(), 7: [{1.5, b"x"}, torch.nn.Parameter(torch.ones(2))], (1, 2): 1 << 99}
    assert [tensor.name for tensor in _matching.of_frame(Frame(state, protocol))] == ["net.weight", "net.bias", "7.1"]


def test_the_metadata_files_of_a_base_are_not_kept_open(folder):
    for rank in range(3):
        (folder / f"__{rank}.metadata").write_bytes(b"N.")
    with _matching.base_for(folder, list, Tally()) as base:
        before = len(os.listdir("/proc/self/fd"))
        assert base.match(base) == []
        assert len(os.listdir("/proc/self/fd")) <= before
