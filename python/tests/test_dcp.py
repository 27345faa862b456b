import concurrent.futures
import os

import pytest
import torch
import torch.distributed.checkpoint as dcp

import gpufs
import rig
import samples
from samples import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an existing checkpoint")


def state(device):
    views = samples.views(device)
    views["parameter"] = views["parameter"].detach()
    return {"model": samples.packed(device), "views": views, "step": 7, "options": {"betas": (0.9, 0.99)}}


def blank(like):
    if isinstance(like, dict):
        return {key: blank(value) for key, value in like.items()}
    if not isinstance(like, torch.Tensor):
        return None
    tensor = torch.empty(like.shape, dtype=like.dtype, device=like.device)
    tensor.untyped_storage().fill_(1)
    return tensor


@pytest.mark.parametrize("ours", ["writer", "reader", "both"])
def test_both_ways(mount, device, ours):
    writer = dcp.FileSystemWriter(mount / "c", thread_count=2) if ours == "reader" else gpufs.dcp.Writer(mount / "c")
    reader = dcp.FileSystemReader(mount / "c") if ours == "writer" else gpufs.dcp.Reader(mount / "c")
    dcp.save(state(device), storage_writer=writer)
    got = blank(state(device))
    dcp.load(got, storage_reader=reader)
    rig.assert_direct()
    assert_same(got, state(device))


def test_targets_of_another_type_or_layout(shared, device):
    saved = samples.gaussian(300, 200, device=device)
    dcp.save({"wider": saved, "strided": saved, "host": saved}, storage_writer=gpufs.dcp.Writer(shared / "c"))
    got = {
        "wider": torch.ones(300, 200, device=device),
        "strided": torch.ones(200, 300, dtype=torch.bfloat16, device=device).T,
        "host": torch.ones(300, 200, dtype=torch.bfloat16),
    }
    dcp.load(got, storage_reader=gpufs.dcp.Reader(shared / "c"))
    assert_same(got, {"wider": saved.float(), "strided": saved, "host": saved.cpu()})


def test_a_planner_that_reuses_one_buffer(shared, device):
    saved = {name: samples.gaussian(99, device=device, seed=seed) for seed, name in enumerate("abc")}
    buffer, got = torch.empty(99, dtype=torch.bfloat16, device=device), {}

    class Planner(dcp.DefaultLoadPlanner):
        def resolve_tensor(self, read_item):
            return buffer

        def commit_tensor(self, read_item, tensor):
            got[read_item.dest_index.fqn] = tensor.clone()

    class Copying(dcp.DefaultSavePlanner):
        def transform_object(self, write_item, tensor):
            return tensor if write_item.index.fqn == "c" else buffer.copy_(tensor)

    dcp.save(saved, storage_writer=gpufs.dcp.Writer(shared / "planned"), planner=Copying())
    rig.assert_direct()
    dcp.load(blank(saved), storage_reader=gpufs.dcp.Reader(shared / "planned"), planner=Planner())
    assert_same(got, saved)


def test_saving_over_a_checkpoint_leaves_only_the_new_one(shared, device):
    path = shared / "again"
    dcp.save({"a": torch.zeros(3), "b": torch.zeros(3)}, storage_writer=dcp.FileSystemWriter(path, thread_count=2))
    (path / "notes.txt").write_text("kept")
    writer = gpufs.dcp.Writer(path)
    dcp.save({"a": torch.ones(3, device=device)}, storage_writer=writer)
    dcp.async_save({"a": torch.full((3,), 2.0, device=device)}, storage_writer=writer).result()
    assert len(os.listdir(path)) == 3
    got = {"a": torch.zeros(3)}
    dcp.load(got, checkpoint_id=path)
    assert got["a"].tolist() == [2, 2, 2]
    (data,) = path.glob("*.distcp")
    os.truncate(data, 100)
    with pytest.raises(dcp.CheckpointException, match="incomplete copy"):
        dcp.load(got, storage_reader=gpufs.dcp.Reader(path))


def test_a_save_deletes_only_the_files_that_it_replaces(shared):
    path, got = shared / "modes", {"a": torch.zeros(3)}
    path.mkdir()
    (path / "__0_0123abcd.distcp").write_text("another save's, which is still running")
    for value, collectives in enumerate([True, False, False, True]):
        dcp.save({"a": torch.full((3,), float(value))}, storage_writer=gpufs.dcp.Writer(path), use_collectives=collectives)
        dcp.load(got, storage_reader=gpufs.dcp.Reader(path))
        assert got["a"].tolist() == [value] * 3
    assert (path / "__0_0123abcd.distcp").exists()


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_tensor(shared):
    saved, got = (torch.quantize_per_tensor(torch.full((9,), value), 0.5, 0, torch.qint8) for value in (2.0, 0.0))
    dcp.save({"q": saved}, storage_writer=gpufs.dcp.Writer(shared / "quantized"))
    dcp.load({"q": got}, storage_reader=gpufs.dcp.Reader(shared / "quantized"))
    assert torch.equal(got, saved)


def test_two_ranks_save_and_reshard(shared, folder, device):
    code = """
        import torch.distributed as dist, torch.distributed.checkpoint as dcp, samples
        from torch.distributed.tensor import DeviceMesh, DTensor, Shard
        rank = int(sys.argv[1])
        dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
        torch.cuda.is_available() and torch.cuda.set_device(0)
        mesh, whole = DeviceMesh(device.type, [0, 1]), samples.gaussian(300, 402, device=device)
        def shard(tensor, dim):
            return DTensor.from_local(tensor.chunk(2, dim)[rank].contiguous(), mesh, [Shard(dim)])
        dcp.save({"w": shard(whole, 0)}, storage_writer=gpufs.dcp.Writer("ranks")), rig.assert_direct()
        got = {"w": shard(torch.zeros_like(whole), 1)}
        dcp.load(got, storage_reader=gpufs.dcp.Reader("ranks")), rig.assert_direct()
        samples.assert_same(got["w"].to_local(), whole.chunk(2, 1)[rank])
        dist.destroy_process_group()
    """
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    commands = [rig.python(code, rank, folder / "meeting", torch=True) for rank in range(2)]
    with concurrent.futures.ThreadPoolExecutor() as threads:
        list(threads.map(lambda command: rig.run(command, cwd=shared, env=environment), commands))
    got = {"w": torch.zeros(300, 402, dtype=torch.bfloat16)}
    dcp.load(got, checkpoint_id=shared / "ranks")
    assert_same(got["w"], samples.gaussian(300, 402, device="cpu"))
