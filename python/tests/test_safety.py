"""Damage, kills, full disks and asynchronous saves."""

import errno
import gc
import itertools
import os
import pickle
import queue
import signal
import subprocess
import threading

import pytest
import safetensors.torch as stock
import torch
import torch.distributed.checkpoint as dcp
from torch.multiprocessing.reductions import StorageWeakRef

import gpufs
import rig
import samples
from gpufs import _lanes, _saving, _spare
from rig import BLOCK
from samples import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an existing checkpoint")


def save_dcp(state, path):
    dcp.save(state, storage_writer=gpufs.dcp.Writer(path))


@pytest.mark.plain
@pytest.mark.parametrize("position", [9, 3 * BLOCK], ids=["start", "middle"])
def test_damage_is_reported_with_the_file_and_the_tensor(mount, device, position):
    def state(seed):
        return {name: samples.noise(5 * BLOCK, device, seed + i) for i, name in enumerate(("first", "hurt", "last"))}

    gpufs.torch.save_file(state(10), mount / "file.safetensors")
    gpufs.torch.save({"model": state(20)}, mount / "file.pt")
    save_dcp(state(30), mount / "dcp")
    for seed in (10, 20, 30):
        mount.damage(samples.bits(state(seed)["hurt"][position : position + 16]))
    # The block at a tensor's start also has the end of the one before.
    name = "hurt" if position > BLOCK else "(first|hurt)"

    with pytest.raises(gpufs.DamagedError, match=f"'{name}'.*file.safetensors") as caught:
        gpufs.torch.load_file(mount / "file.safetensors", device)
    assert (caught.value.errno, caught.value.filename) == (errno.EIO, str(mount / "file.safetensors"))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with gpufs.torch.safe_open(mount / "file.safetensors", "pt", device) as file:
        assert_same(file.get_tensor("last"), state(10)["last"])
    for location in (device, "cpu"):
        with pytest.raises(gpufs.DamagedError, match=f"'model.{name}'.*file.pt"):
            gpufs.torch.load(mount / "file.pt", location)
    with pytest.raises(dcp.CheckpointException, match=f"DamagedError.*'{name}'.*distcp"):
        dcp.load(state(0), storage_reader=gpufs.dcp.Reader(mount / "dcp"))


@pytest.mark.plain
def test_a_load_gets_damaged_blocks_from_the_backup(new_mount, folder, device):
    mount = new_mount(f"heal_from={folder / 'backup'}")
    state = {"hurt": samples.noise(5 * BLOCK, device, 1)}
    gpufs.torch.save_file(state, mount / "file.safetensors")
    rig.command("copy", mount.path, folder / "backup")
    mount.damage(samples.bits(state["hurt"][3 * BLOCK : 3 * BLOCK + 16]))

    assert_same(gpufs.torch.load_file(mount / "file.safetensors", device), state)
    assert mount.stats()["health"]["healing"]["fetched_blocks"] == 1


def test_a_full_disk_leaves_the_old_file(new_mount, device, caplog):
    mount = new_mount("max_size=16M", "codec=none")
    old, huge = {"a": samples.gaussian(99, device=device)}, {"a": samples.noise(20 << 20, device)}
    gpufs.torch.save_file(old, mount / "file")
    save_dcp(old, mount / "dcp")
    with pytest.raises(OSError, match=r"No space left on device; free some space.*/file'"):
        gpufs.torch.save_file(huge, mount / "file")
    assert gpufs.torch.async_save(huge, mount / "file").exception().errno == errno.ENOSPC
    assert "asynchronous save" in caplog.text
    with pytest.raises(dcp.CheckpointException, match="No space left"):
        save_dcp(huge, mount / "dcp")
    assert sorted(os.listdir(mount.path)) == ["dcp", "file"]
    got = {"a": torch.zeros_like(old["a"])}
    dcp.load(got, checkpoint_id=mount / "dcp")
    assert_same([got, stock.load_file(mount / "file", str(device))], [old, old])
    gpufs.torch.save({"a": huge["a"][: 2 << 20].clone()}, mount / "file")
    rig.command("fsck", mount.path)


STOP_MIDWAY = """
    import signal, threading
    from gpufs import _saving, _spare
    deliver, delivered = _saving._deliver, threading.Event()
    def deliver_one(*arguments):
        deliver(*arguments)
        os.kill(os.getpid(), signal.SIGSTOP)
        delivered.wait()
    _saving._deliver = deliver_one
    rig.write(sys.argv[1], rig.weights(9 * rig.BLOCK, 1))
"""


def test_a_stalled_or_killed_saver_leaves_the_old_file_and_harms_nobody(mount):
    old = rig.weights(3 * BLOCK)
    rig.write(mount / "file", old)
    with subprocess.Popen(rig.python(STOP_MIDWAY, mount / "file")) as saver:
        try:
            assert os.WIFSTOPPED(os.waitpid(saver.pid, os.WUNTRACED)[1])
            rig.write(mount / "other", old)
            rig.command("snapshot", "create", mount.path, "meanwhile")
            assert rig.read(mount / "file", len(old)) == old.tobytes()
        finally:
            saver.kill()
    assert sorted(os.listdir(mount.path)) == ["file", "other"]
    assert (mount / "file").read_bytes() == old.tobytes()
    rig.command("fsck", mount.path)


def test_a_save_that_returned_survives_a_kill_of_the_daemon(mount):
    data = rig.weights(5 * BLOCK)
    rig.write(mount / "file", data)
    stats = mount.stats()
    # The supervisor must not get to bring the mount back.
    os.kill(stats["supervisor_pid"], signal.SIGSTOP)
    os.kill(stats["pid"], signal.SIGKILL)
    os.kill(stats["supervisor_pid"], signal.SIGKILL)
    subprocess.run(["fusermount3" if os.geteuid() else "umount", "-uz" if os.geteuid() else "-l", mount.path], check=True)
    mount.mount()
    assert rig.read(mount / "file", len(data)) == data.tobytes()


def test_a_save_keeps_what_the_old_file_had(mount):
    (mount / "file").write_bytes(b"old")
    (mount / "file").chmod(0o640)
    os.setxattr(mount / "file", "user.note", b"kept")
    (mount / "link").symlink_to("file")
    rig.command("set", mount / "file", "codec=none")
    rig.write(mount / "link", rig.weights(BLOCK))
    assert gpufs.last_transfer().stored_bytes == BLOCK
    assert (mount / "link").is_symlink() and os.getxattr(mount / "file", "user.note") == b"kept"
    assert ((mount / "file").stat().st_mode & 0o777, (mount / "file").stat().st_size) == (0o640, BLOCK)


@pytest.fixture
def gate(monkeypatch):
    """Holds back the next asynchronous save, until it is set."""
    opened, deliver = threading.Event(), _saving._Backlog.deliver

    def deliver_late(self, file):
        monkeypatch.undo()
        assert opened.wait(60)
        deliver(self, file)

    monkeypatch.setattr(_saving._Backlog, "deliver", deliver_late)
    yield opened
    opened.set()


@pytest.mark.parametrize("on_mount", [True, False])
@pytest.mark.parametrize("names", [("async_save", "load"), ("async_save_file", "load_file")])
def test_an_asynchronous_save_has_the_tensors_as_they_were(shared, folder, device, gate, names, on_mount):
    path, state = (shared if on_mount else folder) / names[0], samples.packed(device)
    future = getattr(gpufs.torch, names[0])(state, path)
    for tensor in state.values():
        tensor.untyped_storage().fill_(1)
    assert not future.done() and not path.exists() and not future.cancel()
    gate.set()
    assert future.result().direct == on_mount
    assert_same(getattr(gpufs.torch, names[1])(path, device), samples.packed(device), device=device)


def test_a_save_reuses_the_memory_of_a_finished_one_only(shared, device, monkeypatch):
    taken, take, deliver, opened = [], _spare.take, _saving._Backlog.deliver, threading.Event()
    monkeypatch.setattr(_spare, "take", lambda size: taken.append(take(size)) or taken[-1])
    monkeypatch.setattr(_saving, "_EARLY_BYTES", 0)
    monkeypatch.setattr(_saving._Backlog, "deliver", lambda *arguments: opened.wait(60) and deliver(*arguments))
    states = [{"a": samples.gaussian(BLOCK, device=device) + i} for i in range(3)]
    overlapping = [gpufs.torch.async_save_file(states[i], shared / f"reused{i}") for i in range(2)]
    opened.set()
    for future in overlapping:
        future.result()
    gpufs.torch.async_save_file(states[2], shared / "reused2").result()
    assert taken[0] is not taken[1] and taken[2] in taken[:2]
    for i, state in enumerate(states):
        assert_same(stock.load_file(shared / f"reused{i}", str(device)), state)


def assert_no_slot_is_lent():
    assert _lanes._generations[-1].free_slots._value == _lanes.LANES


@pytest.fixture
def stalled_store(monkeypatch):
    """Holds back every write of a chunk, until it is set. `waiting` lists the chunks that have got that far."""
    ended, deliver = threading.Event(), _saving._deliver
    ended.waiting = queue.SimpleQueue()

    def deliver_late(*arguments):
        ended.waiting.put(arguments)
        assert ended.wait(60)
        deliver(*arguments)

    monkeypatch.setattr(_saving, "_deliver", deliver_late)
    yield ended
    ended.set()


def test_an_asynchronous_save_starts_writing_early_but_never_waits_for_the_store(shared, device, stalled_store, gate):
    state = {"a": samples.gaussian(30 * BLOCK, device=device)}
    want = {"a": state["a"].clone()}
    future = gpufs.torch.async_save_file(state, shared / "stalled")
    state["a"].zero_()
    for _ in range(_lanes.MAX_ERRANDS):
        stalled_store.waiting.get(timeout=60)
    assert stalled_store.waiting.empty() and not future.done()
    stalled_store.set()
    gate.set()
    assert future.result().direct
    assert_same(stock.load_file(shared / "stalled", str(device)), want)
    assert_no_slot_is_lent()


def test_an_early_write_that_fails_fails_the_save(mount, device, monkeypatch):
    deliver, turns = _saving._deliver, itertools.count()

    def fail_once(*arguments):
        if next(turns) == 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        deliver(*arguments)

    (mount / "file").write_bytes(b"old")
    monkeypatch.setattr(_saving, "_deliver", fail_once)
    future = gpufs.torch.async_save_file({"a": samples.gaussian(30 * BLOCK, device=device)}, mount / "file")
    assert future.exception().errno == errno.ENOSPC
    assert (mount / "file").read_bytes() == b"old"
    assert_no_slot_is_lent()


def test_an_interrupted_save_closes_its_file_only_after_the_early_writes(mount, device, stalled_store, monkeypatch):
    stage, turns, descriptors = _saving._Stager.stage, itertools.count(), []

    def stage_one(*arguments, **keywords):
        turn = next(turns)
        if turn == 0:
            return stage(*arguments, **keywords)
        if turn == 1:
            threading.Timer(0.3, end_the_stall, stalled_store.waiting.get(timeout=60)[:1]).start()
        raise KeyboardInterrupt

    def end_the_stall(file):
        descriptors.append(file.descriptor)
        stalled_store.set()

    monkeypatch.setattr(_saving._Stager, "stage", stage_one)
    with pytest.raises(KeyboardInterrupt):
        gpufs.torch.async_save_file({"a": samples.gaussian(30 * BLOCK, device=device)}, mount / "file")
    assert descriptors[0] >= 0
    assert open_files_under(mount.path) == 0 and not os.listdir(mount.path)
    assert_no_slot_is_lent()


@pytest.mark.parametrize("second", ["save", "async_save"])
def test_saves_of_one_path_take_effect_in_order(shared, gate, second):
    first = gpufs.torch.async_save("first", shared / "latest")
    threading.Timer(0.3, gate.set).start()
    if future := getattr(gpufs.torch, second)("second", shared / "latest"):
        future.result()
    assert first.done()
    assert torch.load(shared / "latest") == "second"


def test_python_finishes_saves_before_it_exits(shared):
    code = """
        import atexit, time
        from gpufs import _saving, _spare
        deliver = _saving._Backlog.deliver
        _saving._Backlog.deliver = lambda *arguments: time.sleep(1) or deliver(*arguments)
        state = torch.arange(1 << 17, device=device)
        gpufs.torch.async_save(state, sys.argv[1])
        atexit.register(gpufs.torch.save, state, sys.argv[2])
        atexit.register(gpufs.torch.async_save, state, sys.argv[3])
    """
    names = ("unawaited", "at-exit", "unawaited-at-exit")
    rig.run(rig.python(code, *(shared / name for name in names), torch=True))
    for name in names:
        assert torch.equal(torch.load(shared / name, "cpu"), torch.arange(1 << 17))


def test_a_load_waits_for_a_background_save_of_its_path(shared, gate):
    gpufs.torch.async_save("new", shared / "awaited")
    threading.Timer(0.3, gate.set).start()
    assert gpufs.torch.load(shared / "awaited") == "new"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_hold_a_file_that_is_being_saved(mount, gate):
    future = gpufs.torch.async_save("state", mount / "forked")
    assert open_files_under(mount.path) == 1
    if not (pid := os.fork()):
        os._exit(open_files_under(mount.path))
    assert os.waitpid(pid, 0)[1] == 0
    gate.set()
    future.result()
    assert torch.load(mount / "forked") == "state"


def open_files_under(path):
    return sum(os.path.realpath(f"/proc/self/fd/{n}").startswith(str(path)) for n in os.listdir("/proc/self/fd"))


@pytest.mark.parametrize(
    "names", [("save", "load"), ("async_save", "load"), ("save_file", "load_file"), ("async_save_file", "load_file")]
)
def test_no_tensor_or_descriptor_waits_for_the_cycle_collector(shared, device, gate, names):
    gc.disable()
    try:
        state = {"a": samples.gaussian(5 * BLOCK, device=device)}
        saved = StorageWeakRef(state["a"].untyped_storage())
        getattr(gpufs.torch, names[0])(state, shared / "lifetime")
        del state
        assert saved.expired()
        gate.set()
        loaded = StorageWeakRef(getattr(gpufs.torch, names[1])(shared / "lifetime", device)["a"].untyped_storage())
        assert loaded.expired()
        assert open_files_under(shared / "lifetime") == 0
    finally:
        gc.enable()
