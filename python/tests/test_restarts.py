"""Transfers carry on when another daemon takes over the mount."""

import fcntl
import os
import signal
import threading
import types

import pytest

import gpufs
import rig
from gpufs import _protocol
from test_deltas import assert_deltas, assert_reads, assert_small, tuned


@pytest.mark.parametrize("how", ["restart", "crash"])
def test_each_request_of_a_transfer_may_meet_a_new_daemon(mount, monkeypatch, how):
    """So its slots, its keys and its borrowed bases all come from earlier daemons."""
    rig.write(mount / "base", tuned(0))
    one_at_a_time, daemons = threading.Lock(), []

    def ioctl(*arguments):
        with one_at_a_time:
            daemons.append(mount.stats()["pid"])
            # The supervisor gives up on a daemon that does nothing but crash.
            if how == "restart" or len(daemons) % 10 == 0:
                rig.command("restart", mount.path)
            else:
                os.kill(daemons[-1], signal.SIGKILL)
            return fcntl.ioctl(*arguments)

    monkeypatch.setattr(_protocol, "fcntl", types.SimpleNamespace(ioctl=ioctl))
    gpufs.write(mount / "tuned", rig.to_gpu(tuned(1)), base=mount / "base")
    assert_deltas()
    assert_reads(mount / "tuned", 1)
    assert_small(mount / "tuned")
    assert len(set(daemons)) > 5
