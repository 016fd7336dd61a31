"""What lies at a path, on a disk or behind a URL."""

import glob
import os
from collections.abc import Iterable
from typing import Any, Literal, Protocol
from urllib.parse import unquote, urlsplit

from shmloader.chunks.storage import filesystem_of, is_url, reaching, split_chain
from shmloader.errors import ChunkError, ConfigError

Listing = tuple[list[str], list[str]]
"""Files, and folders."""

Kind = Literal["file", "folder"] | None


class Place(Protocol):
    def kind(self, path: str) -> Kind: ...

    def entries(self, folder: str) -> Listing: ...

    def glob(self, pattern: str) -> Listing: ...

    def identity(self, folder: str) -> str: ...

    def distinct(self, files: list[str]) -> list[str]:
        """Without those that are another name for one of the others."""


def place_of(path: str) -> tuple[Place, str]:
    """The place, and the path in a form that means the same in every process."""
    if path.startswith("file://"):
        path = unquote(path.removeprefix("file://"))
    if is_url(path):
        return _Remote(path), path
    path = os.path.expanduser(path)
    if is_pattern(path) and not os.path.isabs(path) and not os.path.lexists(path):
        return _Disk(), os.path.join(glob.escape(os.getcwd()), path)
    # Folding ".." by its spelling would go wrong behind a symbolic link.
    return _Disk(), os.path.realpath(path) if ".." in path.split("/") else os.path.abspath(path)


def is_pattern(path: str) -> bool:
    return "*" in urlsplit(path).path if _is_web(path) else glob.has_magic(path)


def _is_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))


class _Disk:
    def kind(self, path: str) -> Kind:
        if os.path.isfile(path):
            return "file"
        if os.path.isdir(path):
            return "folder"
        if os.path.exists(path):
            raise ConfigError(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file.")
        return None

    def entries(self, folder: str) -> Listing:
        try:
            with os.scandir(folder) as listed:
                entries = list(listed)
            # A broken link counts as a file, so that it is reported.
            files = [e.path for e in entries if e.is_file() or not os.path.exists(e.path)]
            return files, [entry.path for entry in entries if entry.is_dir()]
        except OSError as error:
            raise ChunkError(f"{error.filename} cannot be read: {error.strerror}") from error

    def glob(self, pattern: str) -> Listing:
        folder, name = os.path.split(pattern)
        if os.path.isdir(folder):  # brackets in the name of a real folder are not a pattern
            pattern = os.path.join(glob.escape(folder), name)
        matches = [os.path.normpath(match) for match in glob.glob(pattern, recursive=True)]
        files = [match for match in matches if os.path.isfile(match) or not os.path.exists(match)]
        return files, list(filter(os.path.isdir, matches))

    def identity(self, folder: str) -> str:
        return os.path.realpath(folder)

    def distinct(self, files: list[str]) -> list[str]:
        folders = {folder: os.path.realpath(folder) for folder in set(map(os.path.dirname, files))}
        by_place: dict[str, str] = {}
        for file in files:  # a folder may be reached both directly and by a link
            folder, name = os.path.split(file)
            by_place.setdefault(os.path.join(folders[folder], name), file)
        # Only a link to another of the files is an alias. Links into a store may share content on purpose.
        return [
            file
            for file in by_place.values()
            if not (os.path.islink(file) and os.path.realpath(file) in by_place)
        ]


class _Remote:
    def __init__(self, url: str) -> None:
        self._is_web = _is_web(url)
        self._before, own, self._after = split_chain(url)
        self._scheme = own.partition("://")[0] + "://"
        self._filesystem, _ = filesystem_of(url)
        self._filesystem.invalidate_cache()  # an earlier listing would hide what was added since

    def kind(self, path: str) -> Kind:
        if self._is_web and is_pattern(path):
            return None
        with reaching(path):
            try:
                info = self._filesystem.info(filesystem_of(path)[1])
            except FileNotFoundError:
                if self._is_web:  # its cause tells a missing file from a server that is down
                    raise
                return None
        is_page = self._is_web and info.get("mimetype") == "text/html"
        return "folder" if info["type"] == "directory" or is_page else "file"

    def entries(self, folder: str) -> Listing:
        name = filesystem_of(folder)[1].rstrip("/") + "/"
        with reaching(folder):
            return self._listing(self._filesystem.ls(name, detail=True), name)

    def glob(self, pattern: str) -> Listing:
        with reaching(pattern):
            return self._listing(self._filesystem.glob(filesystem_of(pattern)[1], detail=True).values())

    def identity(self, folder: str) -> str:
        return folder.rstrip("/")

    def distinct(self, files: list[str]) -> list[str]:
        return list(dict.fromkeys(files))

    def _listing(self, infos: Iterable[dict[str, Any]], itself: str = "") -> Listing:
        files: list[str] = []
        folders: list[str] = []
        for info in infos:
            name = info["name"].rstrip("/")
            is_sort_link = self._is_web and "?" in name
            if name != itself.rstrip("/") and not is_sort_link:
                url = self._before + (name if is_url(name) else self._scheme + name) + self._after
                (folders if info["type"] == "directory" else files).append(url)
        return self.distinct(files), self.distinct(folders)
