"""The entry point of `python benchmarks/tensorbench`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Python put this folder on the path. Its parent makes the package importable by name, also in worker processes.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)
    from tensorbench.options import parse_options

    options = parse_options()
    from tensorbench.works import run  # after the options, so that --help does not wait for torch

    sys.exit(run(options))
