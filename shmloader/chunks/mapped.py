"""Memory maps of local files, from which a large row is copied twice as fast as it can be read."""

import mmap
import os
import resource


class MappedFiles:
    """The most recently used files. Each map keeps a descriptor, so their number is limited."""

    def __init__(self) -> None:
        self._most = max(min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8, 1024), 1)
        self._maps: dict[str, tuple[tuple[int, int], memoryview]] = {}

    def view(self, path: str) -> memoryview:
        """The file as it is now. A stale map of a file that has been cut would raise SIGBUS."""
        identity, view = self._maps.pop(path, (None, memoryview(b"")))
        try:
            status = os.stat(path)
            if identity != (status.st_ino, status.st_size):
                with open(path, "rb", buffering=0) as file:
                    view = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except (OSError, ValueError):  # it is gone or empty, or there is no address space for it
            self._maps.clear()
            return memoryview(b"")
        if len(self._maps) == self._most:
            del self._maps[next(iter(self._maps))]
        self._maps[path] = (status.st_ino, status.st_size), view
        return view

    def clear(self) -> None:
        self._maps.clear()
