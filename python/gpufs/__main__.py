"""Runs a Python program after `gpufs.patch()`."""

import os
import pathlib
import runpy
import sys
import types

import gpufs

_USAGE = """usage: python -m gpufs SCRIPT [ARGUMENT ...]
       python -m gpufs -m MODULE [ARGUMENT ...]

Runs a program whose saves and loads on a gpufs mount go straight between the GPU and the mount."""


def _become(arguments: list[str]) -> dict[str, object]:
    """Returns the namespace of a new __main__. It stays in place after the program's last line, for threads and atexit."""
    gpufs.patch()
    sys.argv = arguments
    sys.modules["__main__"] = types.ModuleType("__main__")
    return vars(sys.modules["__main__"])


def _main(arguments: list[str]) -> None:
    if arguments[:1] in (["-h"], ["--help"]):
        print(_USAGE)
    elif arguments[:1] == ["-m"] and len(arguments) > 1:
        _become(arguments[1:])
        runpy._run_module_as_main(arguments[1])  # type: ignore[attr-defined]  # what `python -m` itself calls
    elif not arguments or arguments[0].startswith("-"):
        sys.exit(_USAGE)
    elif not os.path.isfile(arguments[0]):
        sys.exit(f"python -m gpufs: there is no script {arguments[0]!r}. To mount a store, use the gpufs command.")
    else:
        script = pathlib.Path(arguments[0]).absolute()
        # Python puts a script's folder first, where -m has put the working directory.
        sys.path[: 0 if getattr(sys.flags, "safe_path", False) else 1] = [str(script.resolve().parent)]
        namespace = _become(arguments)
        namespace["__file__"] = str(script)
        exec(compile(script.read_bytes(), script, "exec"), namespace)


if __name__ == "__main__":
    _main(sys.argv[1:])
