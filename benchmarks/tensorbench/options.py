"""The command line."""

import argparse
import re
from dataclasses import dataclass
from pathlib import Path

WORKS = (
    "first-call, save-tmpfs, load-tmpfs, save-disk, load-disk, torch-save, torch-load, dcp-save, dcp-load, ratio, async, "
    "memory, transformers-save, transformers-load"
)
PEERS = "gpufs, raw, safetensors, instanttensor, fastsafetensors, runai, torch, dcp, transformers"
SLOW_SECONDS = 2.0


@dataclass(frozen=True)
class CommonOptions:
    """The options that deltabench has too."""

    gpufs: str
    tmpfs: Path
    gib: float
    rounds: int
    works: re.Pattern[str]
    peers: re.Pattern[str]
    device: str
    encrypt: bool
    output: Path | None

    def wants(self, work: str, peer: str) -> bool:
        return bool(self.works.search(work) and self.peers.search(peer))

    @property
    def size(self) -> int:
        """The bytes that each work moves."""
        return int(self.gib * 2**30)

    @property
    def warm_size(self) -> int:
        """The bytes of the file that each peer handles before it is timed."""
        return min(self.size // 4, 128 << 20)


@dataclass(frozen=True)
class Options(CommonOptions):
    disk: Path
    slow_once: bool
    drop_caches: bool


def parse_with_common_options(parser: argparse.ArgumentParser, gib: float) -> argparse.Namespace:
    """Adds the arguments for CommonOptions to the parser's own, and parses the command line."""
    add = parser.add_argument
    add("--gpufs", default="gpufs", metavar="BINARY", help="the gpufs binary (default: the one on PATH)")
    add("--tmpfs", type=Path, default="/dev/shm", metavar="DIR", help="a folder in memory (default: %(default)s)")
    add("--gib", type=float, default=gib, help="the size of the tensors that are timed (default: %(default)s)")
    add("--rounds", type=int, default=3, help="a speed is the median of this many (default: %(default)s)")
    add("--works", type=re.compile, default="", metavar="REGEX", help="measure only the works that match")
    add("--peers", type=re.compile, default="", metavar="REGEX", help="measure only the peers that match")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu is for dry runs (default: %(default)s)")
    add("--encrypt", action="store_true", help="make gpufs's stores encrypted")
    add("--output", type=Path, metavar="FILE", help="also write the rows here, as JSON lines")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.gib <= 0:
        parser.error("--rounds and --gib must be positive")
    return arguments


def parse_options() -> Options:
    parser = argparse.ArgumentParser(
        prog="tensorbench",
        description="Measures saving and loading tensors with gpufs and its peers. Exits with 1 if a row of gpufs failed.",
        epilog=f"Works: {WORKS}. Peers: {PEERS}.",
    )
    add = parser.add_argument
    add("--disk", type=Path, default="/var/tmp", metavar="DIR", help="a folder on the disk (default: %(default)s)")
    add("--slow-once", action="store_true", help=f"one round if it takes over {SLOW_SECONDS:g} s, except for gpufs and raw")
    add(
        "--drop-caches",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="before a load, drop all of the kernel's caches, which needs root; or only the benchmark's files",
    )
    return Options(**vars(parse_with_common_options(parser, gib=8)))
