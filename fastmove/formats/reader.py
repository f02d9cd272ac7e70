"""What the readers of all formats have in common."""

from __future__ import annotations

import abc
import pickle
from typing import Any, final

from ..reading import steps
from ..reading.contents import Contents, LoadOptions
from ..transfer.media import Source


class Reader(abc.ABC):
    """One saved object. Making a reader checks the structure, and reads no tensor's data."""

    format: str  # as `inspect` prints it
    can_map = False

    def __init__(self, source: Source) -> None:
        self.source = source
        self.name = source.name

    def measure(self) -> int:
        return self.source.measure()

    def warning(self) -> str:
        """What a load has found amiss though the file opens, as a clause. Usually empty."""
        return ""

    def finish(self) -> None:  # noqa: B027
        """After the last read, leaves a stream where the format's own loader would."""

    @final
    def load(self, options: LoadOptions) -> Any:
        return steps.load(self.contents(options), options, self.name)

    @abc.abstractmethod
    def contents(self, options: LoadOptions) -> Contents:
        """Follows `select` as far as the format shows without building."""


def require_trust(reader: Reader, options: LoadOptions) -> None:
    """For a format that no restricted unpickler reads."""
    if options.weights_only:
        raise pickle.UnpicklingError(
            f"{reader.name} is a {reader.format}, not a torch checkpoint, and loading it can run "
            "any code. If you trust it, pass weights_only=False."
        )
