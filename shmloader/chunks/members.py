"""How a folder shows which files make up the set that `write_chunks` wrote.

Each member's name holds its number and the size of the set when it was written, so a gap shows in
any copy of the folder. A set changes in one step: the new files wait in a hidden folder until a
manifest names them. Moving them out comes after that, and readers follow the manifest meanwhile.
"""

import json
import re
from collections.abc import Collection
from typing import NamedTuple

from shmloader.errors import ChunkError

STAGING = ".shmloader-partial"
MANIFEST = ".shmloader-set"

_MEMBER = re.compile(r"chunks-(\d{5,9})-of-(\d{5,9})\.msgpack")


def member_name(number: int, total: int) -> str:
    return f"chunks-{number:05}-of-{total:05}.msgpack"


def is_member(name: str) -> bool:
    return _MEMBER.fullmatch(name) is not None


class Manifest(NamedTuple):
    total: int
    """It stays after an append, since the older names cannot tell of the newer files."""
    added: list[str]
    """Members that are either still in the hidden folder or already moved."""
    removed: list[str]

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode()

    @classmethod
    def decode(cls, path: str, encoded: bytes) -> "Manifest":
        try:
            manifest = cls(**json.loads(encoded))
            names = manifest.added + manifest.removed
            if type(manifest.total) is not int or any("/" in name or name[0] == "." for name in names):
                raise ValueError("it names what is not in its folder")
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise ChunkError(f"{path} at offset 0: it is damaged ({error}). Delete it.") from error
        return manifest


def check_whole(folder: str, names: Collection[str], total: int = 0) -> int:
    """Raise unless the members among `names` are a whole set, of `total` or more. Return its size."""
    members = sorted((int(match[1]), int(match[2])) for match in map(_MEMBER.fullmatch, names) if match)
    total = max([total, *(size for _, size in members)])
    numbers = [number for number, _ in members]
    if len(set(numbers)) < len(numbers):
        raise ChunkError(
            f"{folder} holds the files of more than one set that write_chunks made. "
            "Give each set its own folder, or name the files that you want with a glob."
        )
    gap = next((i for i, number in enumerate(numbers) if i != number), len(numbers))
    if gap < total:
        size = min((size for _, size in members if size > gap), default=total)
        raise ChunkError(
            f"{folder}/{member_name(gap, size)} is missing: the folder has {len(numbers)} of the {total} "
            "files that write_chunks made. Restore it, or read the others with a glob such as '*.msgpack'."
        )
    return total
