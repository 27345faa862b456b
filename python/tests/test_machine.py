"""What only a real GPU can show."""

import pytest
import torch

import gpufs
import rig
import samples

pytestmark = pytest.mark.gpu


def keep_busy():
    torch.cuda._sleep(200_000_000)


@pytest.mark.parametrize("names", [("save", "load"), ("save_file", "load_file")])
def test_calls_keep_the_order_of_the_current_stream(shared, names):
    save, load = (getattr(gpufs.torch, name) for name in names)
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(1000, 1000, device="cuda")
        keep_busy()
        tensor += 5
        save({"a": tensor, "strided": tensor.T}, shared / "file")
        # The allocator hands this memory out again while the fill is still queued.
        keep_busy()
        tensor.fill_(6)
        del tensor
        loaded = load(shared / "file", "cuda")
        rig.assert_direct()
        assert all((tensor == 5).all() for tensor in loaded.values())


def test_dlpack_keeps_the_order_too(shared):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(1 << 20, device="cuda")
        keep_busy()
        gpufs.write(shared / "file", tensor.add_(5))
        keep_busy()
        gpufs.read_into(shared / "file", tensor.fill_(6))
        assert (tensor == 5).all()


def test_a_gpu_without_room_for_the_working_memory(shared):
    state = {"a": samples.gaussian(1000, 1000, device="cuda")}
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-9)
    try:
        gpufs.torch.save(state, shared / "file")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "no room" in gpufs.last_transfer().reason
    samples.assert_same(torch.load(shared / "file"), state)


def test_files_over_4_gib(mount):
    code = """
        import concurrent.futures, safetensors, zipfile, torch.distributed.checkpoint as dcp
        gpufs._lanes.CHUNK_BYTES = 32 << 20
        huge = torch.zeros((2 << 30) + 7, dtype=torch.bfloat16, device=device)
        huge[: 1 << 27].normal_(), huge[-(1 << 27) :].normal_()
        state = {"huge": huge, "later": torch.arange(1001, dtype=torch.int16, device=device)}
        def check(got):
            assert all(torch.equal(got[name].to(device), state[name]) for name in state)

        gpufs.torch.save_file(state, "file.safetensors"), rig.assert_direct()
        check(gpufs.torch.load_file("file.safetensors", device)), rig.assert_direct()
        with safetensors.safe_open("file.safetensors", "pt") as file:
            assert torch.equal(file.get_slice("huge")[-9999:], huge[-9999:].cpu())
            assert torch.equal(file.get_tensor("later"), state["later"].cpu())
        gpufs.torch.save(state, "file.pt"), rig.assert_direct()
        testing = concurrent.futures.ThreadPoolExecutor().submit(zipfile.ZipFile("file.pt").testzip)
        check(gpufs.torch.load("file.pt")), rig.assert_direct()
        check(torch.load("file.pt"))
        dcp.save(state, storage_writer=gpufs.dcp.Writer("dcp")), rig.assert_direct()
        got = {name: torch.ones_like(tensor) for name, tensor in state.items()}
        dcp.load(got, storage_reader=gpufs.dcp.Reader("dcp")), rig.assert_direct()
        check(got)
        assert testing.result() is None
    """
    rig.run(rig.python(code, torch=True), cwd=mount.path)
