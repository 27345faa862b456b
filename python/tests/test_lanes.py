import concurrent.futures
import contextlib
import signal
import threading
import time

import pytest

from gpufs import _lanes


def test_work_is_awaited_even_if_starting_its_thread_seemed_to_fail(monkeypatch):
    """The executor queues a call before it starts a thread, so another thread can run a call whose submit has raised."""
    threads, done = _lanes._generations[-1].threads, []
    submit = threads.submit

    def submit_and_fail(lane):
        submit(lane)
        time.sleep(0.05)
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threads, "submit", submit_and_fail)
    _lanes.run(lambda seconds: time.sleep(seconds) or done.append(seconds), [0.3, 0])
    assert sorted(done) == [0, 0.3]


def test_an_error_stops_the_rest_and_is_raised():
    started = []

    def work(item):
        started.append(item)
        time.sleep(0.01)
        assert item != 3

    with pytest.raises(AssertionError):
        _lanes.run(work, range(1000))
    assert 3 in started and len(started) < 1000


def test_ctrl_c_returns_only_when_no_work_is_running():
    done, main, helping = [], threading.main_thread(), threading.Event()

    def work(item):
        if threading.current_thread() is not main:
            helping.set()
            time.sleep(0.1)
            signal.pthread_kill(main.ident, signal.SIGINT)
            time.sleep(0.2)
            done.append(item)

    # A shell starts a background job with this signal ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            _lanes.run(work, "ab", first=helping.wait)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert done == ["a"]


def offer_with_a_slot(errands, call):
    with contextlib.ExitStack() as held:
        held.enter_context(_lanes.slot())
        return errands.offer(call, held)


def test_errands_that_get_no_thread_leave_most_slots_free(monkeypatch):
    """Their owners need slots before they come to `finish`. The pool may be full of lanes that wait for slots too."""
    monkeypatch.setattr(_lanes._generations[-1].threads, "submit", lambda lane: None)
    owners, done = [_lanes.Errands() for _ in range(_lanes.LANES)], []
    accepted = [offer_with_a_slot(owner, lambda: done.append(1)) for owner in owners]
    for owner in owners:
        owner.finish()
    assert sum(accepted) == len(done) == _lanes.MAX_ERRANDS


def test_errands_that_are_cancelled_while_another_thread_finishes_them():
    errands, started, stall = _lanes.Errands(), threading.Event(), threading.Event()
    assert offer_with_a_slot(errands, lambda: (started.set(), stall.wait(60)))
    assert started.wait(60)
    cancelling = threading.Thread(target=errands.cancel, daemon=True)
    cancelling.start()
    while not errands._run.errors:
        time.sleep(0.01)
    threading.Timer(0.2, stall.set).start()
    with pytest.raises(concurrent.futures.CancelledError):
        errands.finish()
    cancelling.join(60)
    assert not cancelling.is_alive()
