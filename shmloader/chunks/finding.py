"""From paths, folders, globs and URLs to the data files that they mean."""

import glob
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from shmloader.chunks.index import Edges
from shmloader.chunks.listing import Place, is_pattern, place_of
from shmloader.chunks.members import MANIFEST, STAGING, Manifest, check_whole
from shmloader.chunks.sniffing import looks_like_records
from shmloader.chunks.storage import log, name_of, open_file
from shmloader.errors import ChunkError, ConfigError

DATA_SUFFIXES = (".msgpack", ".mpk", ".mpack", ".msgp", ".mp")

_SYSTEM_FOLDERS = frozenset({"__MACOSX", "__pycache__", "lost+found", "@eaDir", "$RECYCLE.BIN", "_temporary"})
_NOTES = re.compile(
    r"(readme|licen[cs]e|notice|citation|changelog|makefile|_success|\w+sums|thumbs\.db)"
    r"|.*\.(md|rst|txt|json|ya?ml|toml|ini|cfg|log|py|sh|ipynb|html|pdf|png|jpe?g|svg|crc|md5|sha\d*|lock|dvc)"
    r"|.*:zone\.identifier"
)
_LEFTOVERS = re.compile(r".*(~|\.(bak|old|orig|tmp|temp|swp|part|partial|incomplete|crdownload))")
_LONGEST_NOTE = 1 << 20
_PACKED = (".gz", ".zst", ".xz", ".bz2", ".lz4", ".zip")


def natural_order(path: str) -> list[list[Any]]:
    """A sort key by which `part-2` comes before `part-10`."""
    parts = [re.split(r"([0-9]+)", part) for part in path.split("/")]
    return [*([int(s) if i % 2 else s for i, s in enumerate(part)] for part in parts), ["", -1, path]]


def find_files(paths: Any, also: tuple[str, ...] = ()) -> list[str]:
    """Absolute paths and URLs, in the order to read them. `also` are more suffixes that count as data."""
    if isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable):
        paths = [paths]
    given = (
        sorted(paths, key=lambda path: natural_order(str(path))) if isinstance(paths, set) else list(paths)
    )
    if not given or not all(
        isinstance(path, str | bytes | os.PathLike) and os.fspath(path) for path in given
    ):
        raise ConfigError(f"expected a path, a folder, a glob, a URL or a list of these, not {given!r:.200}")
    return [file for path in given for file in _find(*place_of(os.fsdecode(path)), also)]


def data_files_in(folder: Path) -> list[str]:
    """The names of the data files in the folder itself."""
    files = [entry.path for entry in os.scandir(folder) if entry.is_file()]
    return sorted(map(os.path.basename, _Sifter(()).sift(files)), key=natural_order)


def _find(place: Place, path: str, also: tuple[str, ...]) -> list[str]:
    kind = place.kind(path)
    if kind == "file":
        return [path]
    sifter = _Sifter(also)
    if kind == "folder":
        files = list(_walk(place, path, sifter, set()))
    elif is_pattern(path):
        files = _glob(place, path, sifter)
    else:
        raise ChunkError(f"{path} does not exist")
    if not files:
        others = f", only {_some(sifter.skipped)}" if sifter.skipped else ""
        verb = "holds" if kind else "matches"
        raise ChunkError(f"{path} {verb} no {'data' if also else 'MessagePack'} files{others}")
    if sifter.skipped:
        log.warning("%s: not read as data: %s. Name a file to read it.", path, _some(sifter.skipped))
    return place.distinct(sorted(files, key=lambda file: natural_order(file.replace(f"/{STAGING}/", "/"))))


def _some(paths: list[str]) -> str:
    names = sorted(map(name_of, paths))
    return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "")


def _glob(place: Place, pattern: str, sifter: "_Sifter") -> list[str]:
    spelt_out = set(pattern.split("/"))
    files, folders = (
        [path for path in paths if _SYSTEM_FOLDERS.isdisjoint(set(path.split("/")) - spelt_out)]
        for paths in place.glob(pattern)
    )
    suffix = posixpath.splitext(name_of(pattern))[1]
    if suffix and not glob.has_magic(suffix):  # the user has said which files are data
        sifter.suffixes += (suffix.lower(),)
    found, seen = sifter.sift(files), set[str]()
    return found + [file for folder in folders for file in _walk(place, folder, sifter, seen)]


def _walk(place: Place, folder: str, sifter: "_Sifter", seen: set[str]) -> Iterator[str]:
    if (identity := place.identity(folder)) in seen:  # a link back to a parent
        return
    seen.add(identity)
    files, folders = place.entries(folder)
    staging = next((path for path in folders if name_of(path) == STAGING), None)
    total = 0
    if (manifest_path := next((path for path in files if name_of(path) == MANIFEST), None)) is not None:
        with open_file(manifest_path) as file:
            total, added, removed = Manifest.decode(file.path, file.read(0, file.size()))
        staged = {name_of(path): path for path in place.entries(staging)[0]} if staging else {}
        staged = {name: staged[name] for name in added if name in staged}
        replaced = {*removed, *staged}
        files = [path for path in files if name_of(path) not in replaced] + list(staged.values())
    check_whole(folder, list(map(name_of, files)), total)
    found = sifter.sift(files)
    if staging and not found:
        raise ChunkError(
            f"{folder} is incomplete: its writer is still at work, or was killed. Write it again."
        )
    yield from found
    for child in sorted(folders):
        name = name_of(child)
        if not name.startswith(".") and name not in _SYSTEM_FOLDERS:
            yield from _walk(place, child, sifter, seen)


class _Sifter:
    """Tells data files from what else lies around, by name where that is clear and else by content."""

    def __init__(self, also: tuple[str, ...]) -> None:
        self.suffixes = DATA_SUFFIXES + also
        self.skipped: list[str] = []
        """Files that might be data, which the user is told of."""

    def sift(self, paths: Iterable[str]) -> list[str]:
        names = {path: name_of(path).lower() for path in paths}
        verdicts = {path: self._judge(path, name, names.__contains__) for path, name in names.items()}
        # A damaged file looks like nothing, but it has the suffix of its neighbours.
        suffixes = {posixpath.splitext(names[path])[1] for path in names if verdicts[path]} - {""}
        for path in [path for path in names if verdicts[path] is None]:
            verdicts[path] = posixpath.splitext(names[path])[1] in suffixes
            if not verdicts[path]:
                self.skipped.append(path)
        return [path for path in names if verdicts[path]]

    def _judge(self, path: str, name: str, exists: Callable[[str], bool]) -> bool | None:
        """None where neither the name nor the content settles it."""
        stem, suffix = posixpath.splitext(name)
        if name.startswith("."):
            if suffix in self.suffixes and not name.startswith("._"):
                self.skipped.append(path)
            return False
        if name.endswith(self.suffixes):
            return True
        if suffix in _PACKED and stem.endswith(DATA_SUFFIXES) and not exists(path[: -len(suffix)]):
            return True  # reading it raises, and says to unpack it
        if _LEFTOVERS.fullmatch(name):
            self.skipped.append(path)
            return False
        is_note = _NOTES.fullmatch(name) is not None
        try:
            with open_file(path) as file:
                edges = Edges.of(file)
        except ChunkError:
            if is_note:
                return False
            raise
        if edges.is_ours() or looks_like_records(edges.first):
            return True
        return False if not edges.size or (is_note and edges.size <= _LONGEST_NOTE) else None
