"""What a conversion leaves out, and how much it may still build."""

from __future__ import annotations

_ENTRY_BYTES = 200
MAX_DEPTH = 100


class ConversionError(Exception):
    """The file is sound, but cannot be converted as asked."""


class Ledger:
    def __init__(self, room_bytes: int) -> None:
        self.left_out: list[tuple[str, str]] = []
        self.optimizers: list[str] = []
        self._room = room_bytes

    def spend(self, name: str = "", entries: int = 1) -> None:
        """What is shared gets a name for each path to it, and paths can double at each level."""
        self._room -= entries * _ENTRY_BYTES + len(name)
        if self._room < 0:
            raise ConversionError(
                "it has far more names than its size can account for. Pick a part with --select."
            )

    def leave(self, name: str, what: str) -> None:
        self.spend(name + what)
        self.left_out.append((name, what))

    def nothing_left(self) -> ConversionError:
        some = "".join(f" {name or 'It'} is {what}." for name, what in self.left_out[:5])
        return ConversionError(
            f"it has no tensor that can be converted.{some} `fastmove inspect` shows what it "
            "holds, and --select reaches into objects."
        )
