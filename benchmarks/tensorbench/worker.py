"""Worker processes, for peers that may crash or hang, and for measurements that need a fresh process."""

import gc
import multiprocessing
import os
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TypeVar, cast

from tensorbench.report import describe
from tensorbench.timing import open_device

T = TypeVar("T")

START_TIMEOUT = 120


class WorkerError(Exception):
    pass


class Worker:
    """A process that runs the calls sent to it. It starts at once, so that several can import torch side by side."""

    def __init__(self, device: str, timeout: float) -> None:
        self.device = device
        self.timeout = timeout
        self.ready = False
        self._start()

    def wait_until_ready(self) -> None:
        if not self.ready:
            self._receive(START_TIMEOUT)
            self.ready = True

    def call(self, function: Callable[[], T]) -> T:
        """Runs a picklable function in the process. If an earlier call ended the process, a new one starts."""
        if not self.process.is_alive():
            self._start()
        self.wait_until_ready()
        self.connection.send(function)
        return cast(T, self._receive(self.timeout))

    def stop(self) -> None:
        self.process.kill()
        self.process.join(10)

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, self.device), daemon=True)
        self.process.start()
        theirs.close()
        self.ready = False

    def _receive(self, timeout: float) -> object:
        if not self.connection.poll(timeout):
            self.stop()
            raise TimeoutError(f"no answer in {timeout:.0f} s")
        try:
            result = self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join(10)
            raise WorkerError(f"the process ended with status {self.process.exitcode}") from None
        if isinstance(result, WorkerError):
            raise result
        return result


def _serve(connection: "Connection[object, Callable[[], object]]", device: str) -> None:
    warnings.simplefilter("ignore")
    open_device(device)
    gc.freeze()
    connection.send(None)
    while True:
        try:
            function = connection.recv()
        except EOFError:
            os._exit(0)  # a loader's threads must not keep an orphan alive
        try:
            connection.send(function())
        except Exception as error:
            connection.send(WorkerError(describe(error)))
