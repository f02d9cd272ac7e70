"""The `fastmove` command. docs/command-line.md describes it."""

from .commands import main

__all__ = ["main"]
