"""The exceptions that the package adds to Python's own."""

import errno


class FormatError(ValueError):
    """A file is not in the format that the call expects. The message names the file and the fault."""


class DamagedError(OSError):
    """A part of a file cannot be read. `filename` names the file, and `tensor` what was being read from it."""

    def __init__(self, filename: str, tensor: str) -> None:
        advice = "restore the file from a backup; on a gpufs mount, `gpufs fsck` lists all damaged files"
        super().__init__(
            errno.EIO, f"cannot read {tensor!r}, because its data is damaged or unreachable ({advice})", filename
        )
        self.tensor = tensor

    def __reduce__(self) -> tuple[type["DamagedError"], tuple[str, str]]:
        # torch.distributed and multiprocessing send exceptions to other processes.
        return DamagedError, (self.filename, self.tensor)
