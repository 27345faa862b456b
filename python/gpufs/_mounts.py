"""Recognises a gpufs mount."""

import os


def is_gpufs(target: int | str) -> bool:
    """Takes a descriptor or a path. Only a mount has this attribute, and no tool copies it, since it is never listed."""
    try:
        os.getxattr(target, "user.gpufs.setting")
    except OSError:
        return False
    return True


def is_on_mount(path: object) -> bool:
    """Reports whether an argument is a path that leads into a gpufs mount. The file need not exist."""
    return isinstance(path, str | os.PathLike) and is_gpufs(os.path.dirname(os.path.realpath(path)))
