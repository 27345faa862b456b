"""What all works share: the options, the report, and the rule for rounds and settings."""

import faulthandler
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from tensorbench.options import SLOW_SECONDS, Options
from tensorbench.report import GPUFS, Report, describe

STALL_SECONDS = 60


@dataclass(frozen=True)
class Bench:
    options: Options
    device: torch.device
    report: Report

    def wants_another_round(self, peer: str, seconds: Sequence[float]) -> bool:
        """Takes the seconds of the rounds so far. If the next one stalls, all threads' stacks are printed."""
        faulthandler.dump_traceback_later(STALL_SECONDS)
        if self.options.slow_once and seconds and seconds[0] > SLOW_SECONDS and peer not in (GPUFS, "raw"):
            return False
        return len(seconds) < self.options.rounds

    def measure_speed(self, work: str, peer: str, size: int, settings: Sequence[str], run: Callable[[str], float]) -> None:
        """Adds a row for the best of the settings. `run` moves size bytes with a setting, and returns the seconds."""
        faulthandler.dump_traceback_later(STALL_SECONDS)
        trials, notes = {}, []
        for setting in settings:
            try:
                trials[setting] = run(setting)
                notes.append(f"{setting}: {size / trials[setting] / 1e9:.3g}")
            except Exception as error:
                if len(settings) == 1:
                    raise
                notes.append(f"{setting}: {describe(error)[:150]}")
                if isinstance(error, TimeoutError):
                    break  # another hang would cost as much again
        seconds = []
        if trials:
            best = min(trials, key=trials.__getitem__)
            seconds.append(trials[best])
            while self.wants_another_round(peer, seconds):
                seconds.append(run(best))
        note = f"[{'; '.join(notes)}]" if len(settings) > 1 else ""
        self.report.add(work, peer, "GB/s", [size / elapsed / 1e9 for elapsed in seconds], note)
