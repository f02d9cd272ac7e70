"""Tuning, read from the environment at import. Results never depend on it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from . import cores
from .extension import core


@dataclass(frozen=True)
class Settings:
    chunk_bytes: int
    threads: int
    copy: str
    huge_pages: bool
    direct_io: bool | None  # None: where it is likely to win

    @cached_property
    def options(self) -> core.Options:
        return core.Options(
            self.chunk_bytes, self.threads, self.copy == "batch", self.huge_pages, self.direct_io
        )


def from_environment(environment: Mapping[str, str]) -> Settings:
    def number(name: str, default: int, least: int, most: int) -> int:
        text = environment.get(name, "").strip() or str(default)
        if not (text.isdecimal() and least <= int(text) <= most):
            raise ValueError(f"{name} is {text!r}. Set it to a whole number, {least} to {most}.")
        return int(text)

    copy = environment.get("FASTMOVE_COPY", "").strip().lower() or "loop"
    if copy not in ("batch", "loop", "torch"):
        raise ValueError(f"FASTMOVE_COPY is {copy!r}. Set it to batch, loop or torch.")
    direct = environment.get("FASTMOVE_DIRECT_IO", "").strip().lower() or "auto"
    if direct not in ("auto", "0", "1"):
        raise ValueError(f"FASTMOVE_DIRECT_IO is {direct!r}. Set it to auto, 0 or 1.")
    return Settings(
        chunk_bytes=number("FASTMOVE_CHUNK_BYTES", 4 << 20, 64, 64 << 20),
        threads=number("FASTMOVE_THREADS", min(cores.own_share(environment), 16), 1, 256),
        copy=copy,
        huge_pages=bool(number("FASTMOVE_HUGE_PAGES", 1, 0, 1)),
        direct_io=None if direct == "auto" else direct == "1",
    )


current = from_environment(os.environ)
