"""Runs a Python program after `gpufs.patch()`."""

import os
import runpy
import sys

import gpufs

_USAGE = """usage: python -m gpufs SCRIPT [ARGUMENT ...]
       python -m gpufs -m MODULE [ARGUMENT ...]

Runs a program whose saves and loads on a gpufs mount go straight between the GPU and the mount."""


def _main(arguments: list[str]) -> None:
    if arguments[:1] in (["-h"], ["--help"]):
        print(_USAGE)
    elif arguments[:1] == ["-m"] and len(arguments) > 1:
        gpufs.patch()
        sys.argv = arguments[1:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    elif not arguments or arguments[0].startswith("-"):
        sys.exit(_USAGE)
    elif not os.path.exists(arguments[0]):
        sys.exit(
            f"python -m gpufs: there is no script {arguments[0]!r}. To mount or inspect a store, use the gpufs command."
        )
    else:
        # Python puts a script's folder first, where -m has put the working directory.
        sys.path[: 0 if getattr(sys.flags, "safe_path", False) else 1] = [os.path.dirname(os.path.realpath(arguments[0]))]
        gpufs.patch()
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    _main(sys.argv[1:])
