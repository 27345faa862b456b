"""Finds the records of the ZIP files that torch.save writes. Python's zipfile parses them."""

import io
import struct
import zipfile
from collections.abc import Callable

LOCAL_HEADER = struct.Struct("<4s22xHH")  # the signature, and the lengths of the name and the extra field
SIGNATURE = b"PK\3\4"

# zipfile raises these for a malformed file.
MALFORMED = (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error)


class Window(io.RawIOBase):
    """A read-only file whose bytes come from a function of an offset and a length."""

    def __init__(self, read_at: Callable[[int, int], bytes], size: int) -> None:
        self._read_at, self._size, self._position = read_at, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise ValueError("the file is too short")
        self._position = position
        return position

    def readinto(self, buffer: memoryview, /) -> int:  # type: ignore[override]
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def read(self, length: int = -1, /) -> bytes:
        rest = max(self._size - self._position, 0)
        data = self._read_at(self._position, rest if length < 0 else min(length, rest))
        self._position += len(data)
        return data


class Archive:
    """The directory of a ZIP file. Making it raises one of MALFORMED unless torch.save could have written the file."""

    def __init__(self, read_at: Callable[[int, int], bytes], size: int) -> None:
        self._read_at = read_at
        if read_at(0, len(SIGNATURE)) != SIGNATURE:
            raise ValueError("it is not a ZIP file")
        with zipfile.ZipFile(Window(read_at, size)) as directory:
            listed, self.directory_offset = directory.infolist(), directory.start_dir
        # All names start with the same folder.
        self.records = {record.filename.partition("/")[2]: record for record in listed}
        if len(self.records) != len(listed) or "data.pkl" not in self.records or "constants.pkl" in self.records:
            raise ValueError("torch.save did not write it")
        if any(r.compress_type != zipfile.ZIP_STORED or not 0 <= r.header_offset <= size - r.file_size for r in listed):
            raise ValueError("it has compressed records")
        if "byteorder" in self.records and self.read("byteorder") != b"little":
            raise ValueError("its numbers are big-endian")
        self.storages = {name: record for name, record in self.records.items() if name.startswith("data/")}

    def local_header(self, name: str) -> bytes:
        return self._read_at(self.records[name].header_offset, LOCAL_HEADER.size)

    def data_offset(self, name: str, local_header: bytes = b"") -> int:
        signature, name_length, extra_length = LOCAL_HEADER.unpack(local_header or self.local_header(name))
        if signature != SIGNATURE:
            raise ValueError(f"the record {name} has no header")
        return self.records[name].header_offset + LOCAL_HEADER.size + int(name_length + extra_length)

    def read(self, name: str) -> bytes:
        return self._read_at(self.data_offset(name), self.records[name].file_size)
