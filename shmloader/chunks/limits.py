"""What a file may ask of its reader. docs/chunk-files.md states these."""

MAX_RECORD = 2 << 30
"""The bytes of one sample of ours, or of one object in another program's file."""

MAX_CHUNK_BYTES = 1 << 30
"""The largest `chunk_bytes`."""

MAX_DECODED = MAX_CHUNK_BYTES + MAX_RECORD
"""The bytes of one chunk once decompressed: it ends with the sample that fills it."""

MAX_ITEMS = 1 << 27
"""The samples in one chunk, or the entries of one list or map."""

MAX_NESTING = 128


def inside(depth: int) -> int:
    """The depth of what a container at `depth` holds."""
    if depth >= MAX_NESTING:
        raise ValueError(f"values nest deeper than the limit of {MAX_NESTING}")
    return depth + 1
