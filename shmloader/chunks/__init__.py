"""Chunk files: our own format, and other programs' MessagePack. Nothing here knows of processes."""

from shmloader.chunks.chunkset import ChunkSet
from shmloader.chunks.writer import ChunkWriter, write_chunks

__all__ = ["ChunkSet", "ChunkWriter", "write_chunks"]
