"""Recipes for samples. A source starts nothing."""

from shmloader.sources.coerce import as_source
from shmloader.sources.generators import from_generator
from shmloader.sources.indexed import from_arrays, from_chunks, from_sequence
from shmloader.sources.mixing import mix
from shmloader.sources.source import Source

__all__ = ["Source", "as_source", "from_arrays", "from_chunks", "from_generator", "from_sequence", "mix"]
