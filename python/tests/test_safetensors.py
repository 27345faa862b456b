import json
import threading

import pytest
import safetensors
import safetensors.torch as stock
import torch
from hypothesis import given, settings
from hypothesis import strategies as some

import gpufs
import rig
import samples
from gpufs import _tensors
from samples import assert_same

CPU = torch.device("cpu")


def test_safetensors_reads_ours(shared, device):
    tensors = samples.packed(device) | samples.views(device)
    gpufs.torch.save_file(tensors, shared / "ours", {"format": "pt"})
    rig.assert_direct()
    assert_same(stock.load_file(shared / "ours"), tensors, device=CPU)
    with safetensors.safe_open(shared / "ours", "pt") as file:
        assert file.metadata() == {"format": "pt"}


def test_we_read_those_of_safetensors(shared, device):
    tensors = samples.packed(device)
    stock.save_file(tensors, shared / "theirs", {"a": "b"})
    rig.command("compact", shared)  # this commits, so that the blocks are stored
    assert_same(gpufs.torch.load_file(shared / "theirs", str(device)), tensors, device=device)
    rig.assert_direct()
    assert gpufs.last_transfer().stored_bytes < gpufs.last_transfer().bytes
    assert_same(gpufs.torch.load_file(shared / "theirs"), tensors, device=CPU)
    with (
        gpufs.torch.safe_open(shared / "theirs", "pt", device) as ours,
        safetensors.safe_open(shared / "theirs", "pt") as theirs,
    ):
        assert (ours.keys(), ours.metadata()) == (theirs.keys(), theirs.metadata())
        for name in tensors:
            assert_same(ours.get_tensor(name), tensors[name], name, device)
            assert ours.get_slice(name).get_shape() == theirs.get_slice(name).get_shape()
            assert ours.get_slice(name).get_dtype() == theirs.get_slice(name).get_dtype()
        with pytest.raises(KeyError, match="no tensor 'other'"):
            ours.get_tensor("other")


def test_no_tensors(shared):
    gpufs.torch.save_file({}, shared / "none")
    assert stock.load_file(shared / "none") == gpufs.torch.load_file(shared / "none") == {}


def test_off_a_mount_and_on_the_host(folder, shared, device, monkeypatch):
    tensors = samples.packed(device) | samples.views(device)
    gpufs.torch.save_file(tensors, folder / "file")
    assert_same(gpufs.torch.load_file(folder / "file", device), tensors, device=device)
    assert "not on a gpufs mount" in gpufs.last_transfer().reason
    monkeypatch.setattr(_tensors, "gpu_of", lambda device: None)
    gpufs.torch.save_file(tensors, shared / "file")
    assert_same(gpufs.torch.load_file(shared / "file", device), tensors, device=device)
    assert gpufs.last_transfer().reason == "no data is on an NVIDIA GPU"
    assert (shared / "file").read_bytes() == (folder / "file").read_bytes()


def test_strided_tensor_with_long_rows(shared, device, monkeypatch):
    monkeypatch.setattr(_tensors, "_MAX_ROW_BYTES", 1000)
    tensors = samples.views(device)
    gpufs.torch.save_file(tensors, shared / "rows")
    assert_same(stock.load_file(shared / "rows"), tensors, device=CPU)


@pytest.fixture(scope="module")
def cube(shared, device):
    tensor = samples.gaussian(23, 31, 101, device=device)
    gpufs.torch.save_file({"before": samples.noise(8, device).view(torch.int64), "cube": tensor}, shared / "cube")
    with gpufs.torch.safe_open(shared / "cube", "pt", device) as file:
        held = {"slice": file.get_slice("cube"), "tensor": tensor}  # a slice outlives its block
    yield held.values()
    held.clear()


bound = some.none() | some.integers(-40, 40)
index_item = some.integers(-23, 22) | some.builds(slice, bound, bound, some.none() | some.integers(1, 9))


@given(some.lists(index_item, max_size=3), some.sampled_from([(), (...,), (None,)]), some.sampled_from([20_000, 1 << 30]))
def test_slices(cube, items, extra, temporary_bytes):
    in_file, tensor = cube
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_tensors, "MAX_TEMPORARY_BYTES", temporary_bytes)
        got = in_file[(*extra, *items)]
    assert_same(got, tensor[(*extra, *items)])
    assert got.untyped_storage().nbytes() == got.nbytes


def test_slices_by_lists_and_out_of_range(cube):
    in_file, tensor = cube
    assert_same(in_file[[3, 1], :5], tensor[[3, 1], :5])
    with pytest.raises(IndexError):
        in_file[23]


def test_threads_share_an_open_file(cube):
    (in_file, tensor), got = cube, {}
    threads = [threading.Thread(target=lambda i=i: got.update({i: in_file[i:]})) for i in range(20)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same(got, {i: tensor[i:] for i in range(20)})


def test_a_gpu_without_room_for_the_tensors(shared, device, monkeypatch):
    gpufs.torch.save_file({name: samples.gaussian(200_000, device=device) for name in "abc"}, shared / "too-large")
    empty, made = torch.empty, []

    def empty_once(*shape, **options):
        if options.get("dtype") == torch.bfloat16 and options["device"] == device:
            made.append(shape)
            if len(made) > 1:
                raise torch.OutOfMemoryError("out of memory")
        return empty(*shape, **options)

    monkeypatch.setattr(torch, "empty", empty_once)
    with pytest.raises(torch.OutOfMemoryError):
        gpufs.torch.load_file(shared / "too-large", device)


def test_what_cannot_be_saved_is_named(shared):
    for tensors, text in [
        ({"a": 3}, "'a' is a int"),
        ({3: torch.ones(1)}, "3 cannot be the name"),
        ({"__metadata__": torch.ones(1)}, "cannot be the name"),
        ({"a": torch.eye(2).to_sparse()}, "'a' is sparse"),
        ({"a": torch.ones(1, device="meta")}, "without data"),
        ({"a": torch.ones(1, dtype=torch.complex128)}, "complex128"),
    ]:
        with pytest.raises(ValueError, match=text):
            gpufs.torch.save_file(tensors, shared / "refused")
    with pytest.raises(TypeError, match="must all be strings"):
        gpufs.torch.save_file({}, shared / "refused", {"step": 1})
    assert not (shared / "refused").exists()


def framed(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(dtype="U8", shape=(4,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("contents", "text"),
    [
        (b"", "has 0 bytes"),
        (b"\xff" * 64, "impossible length"),
        (b"PK\3\4" + bytes(60), "use gpufs.torch.load"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (framed(b"{"), "Expecting"),
        (framed(b"\xff"), "utf-8"),
        (framed(b"[" * 100_000), "recursion"),
        (framed([]), "not a JSON object"),
        (framed({"__metadata__": {"a": 1}}), "metadata"),
        (framed({"a": entry("Q4")}, bytes(4)), "type 'Q4'"),
        (framed({"a": entry(shape=[-4])}, bytes(4)), "no valid shape"),
        (framed({"a": entry(shape=[0, 1 << 62, 1 << 62], offsets=[0, 0])}), "no valid shape"),
        (framed({"a": entry(shape=[5])}, bytes(4)), "needs 5 bytes"),
        (framed({"a": entry(), "b": entry()}, bytes(4)), "does not start where"),
        (framed({"a": entry()}, bytes(3)), "incomplete copy"),
        (framed({"a": entry(shape=[1 << 50], offsets=[0, 1 << 50])}), "incomplete copy"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_headers(folder, contents, text):
    (folder / "bad").write_bytes(contents)
    with pytest.raises(gpufs.FormatError, match=f"bad' is not a valid safetensors file: .*{text}"):
        gpufs.torch.load_file(folder / "bad")


any_json = some.recursive(
    some.none() | some.booleans() | some.integers(-1, 9) | some.integers() | some.floats() | some.text(max_size=3),
    lambda inner: some.lists(inner, max_size=3) | some.dictionaries(some.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)
any_entry = some.builds(
    entry,
    some.sampled_from(["U8", "F4", "F32"]) | any_json,
    some.sampled_from([[4], [], [2, 2], [8], [0]]) | any_json,
    some.sampled_from([[0, 4], [4, 4], [0, 0]]) | any_json,
)


@settings(max_examples=400)
@given(some.dictionaries(some.sampled_from(["a", "b", "__metadata__"]), any_entry | any_json).map(framed) | some.binary())
def test_fuzzed_headers_are_refused_or_agree_with_safetensors(scratch, start):
    (scratch / "fuzzed").write_bytes(start + b"abcd")
    try:
        ours = gpufs.torch.load_file(scratch / "fuzzed")
    except gpufs.FormatError:
        return
    assert_same(ours, stock.load_file(scratch / "fuzzed"))
