"""The record that `fastmove.pickle` writes: a valid pickle whose parts can be streamed."""

from .layout import SIGNATURE
from .reader import Reader, ReadOptions, read, unpack
from .writer import dump, dumps

__all__ = ["SIGNATURE", "ReadOptions", "Reader", "dump", "dumps", "read", "unpack"]
