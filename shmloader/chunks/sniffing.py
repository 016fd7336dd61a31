"""Tell MessagePack from other content. Almost any bytes parse as it: text is a run of small numbers."""

import codecs
import string
from itertools import islice

import msgpack

from shmloader.chunks.storage import MALFORMED

_CONVERT = "Convert it with `shmloader convert`."
_UNPACK = "Unpack it first."
_SIGNATURES = {
    b"\x93NUMPY": f"a NumPy file. {_CONVERT}",
    b"PK\x03\x04": f"a zip archive. If it is an .npz file: {_CONVERT}",
    b"\x1f\x8b\x08": f"compressed with gzip. {_UNPACK}",
    b"\x28\xb5\x2f\xfd": f"compressed with zstd. {_UNPACK}",
    b"\xfd7zXZ\x00": f"compressed with xz. {_UNPACK}",
    b"BZh9": f"compressed with bzip2. {_UNPACK}",
    b"\x89PNG\r\n": "an image.",
    b"\xff\xd8\xff": "an image.",
    b"\x89HDF\r\n": "an HDF5 file.",
    b"PAR1": "a Parquet file.",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`.",
    **{bytes([0x80, protocol]): "a pickle, which is never loaded." for protocol in (2, 3, 4, 5)},
}
_STR_8 = 0xD9  # with a length after it, this can be a letter in UTF-8


def is_map(first_byte: int) -> bool:
    return 0x80 <= first_byte <= 0x8F or first_byte in (0xDE, 0xDF)


def is_array(first_byte: int) -> bool:
    return 0x90 <= first_byte <= 0x9F or first_byte in (0xDC, 0xDD)


def other_format(first: bytes, *, guess: bool) -> str | None:
    """What a file that starts so is, if it is not MessagePack. `guess` also refuses the unlikely."""
    for signature, name in _SIGNATURES.items():
        if first.startswith(signature):
            return name
    if len(first) >= (2 if guess and first.isascii() else 8) and first[0] != _STR_8 and _is_text(first):
        return f"text. If it is JSON Lines: {_CONVERT}"
    starts_with_small_number = first[0] < 0x80 or first[0] >= 0xE0
    if guess and starts_with_small_number and len(first) > 1 and not _holds_only_numbers(first):
        return "of an unknown kind. If it does hold one object for each sample, pass layout='records'."
    return None


def looks_like_records(first: bytes) -> bool:
    """Whether a file whose name says nothing is worth reading."""
    is_extension = first[:1] in (b"\xc7", b"\xc8", b"\xc9")
    if not first or not (is_map(first[0]) or is_array(first[0]) or is_extension):
        return False
    return other_format(first, guess=True) is None and _first_objects(first) is not None


def _is_text(first: bytes) -> bool:
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(first)
    except UnicodeDecodeError:
        return False
    return "".join(text.split()).isprintable()


def _holds_only_numbers(first: bytes) -> bool:
    """Not counting zeros alone, or text in another encoding than UTF-8."""
    marks = first.replace(b"\0", b"")
    letters = len(marks) - len(marks.translate(None, string.printable.encode()))
    objects = _first_objects(first)
    return letters < 0.8 * len(marks) and objects is not None and {int, float}.issuperset(map(type, objects))


def _first_objects(first: bytes) -> list[object] | None:
    unpacker = msgpack.Unpacker(strict_map_key=False)
    unpacker.feed(first)
    try:
        whole = 0
        while True:
            unpacker.skip()  # which, unlike unpacking, takes no memory for what a header claims
            whole += 1
    except msgpack.OutOfData:
        pass
    except MALFORMED:
        return None
    unpacker = msgpack.Unpacker(strict_map_key=False)
    unpacker.feed(first)
    try:
        return list(islice(unpacker, whole))
    except MALFORMED:
        return None
