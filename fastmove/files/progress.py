"""The `progress` argument."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

ProgressArgument = bool | Callable[[int, int], object] | None


@contextlib.contextmanager
def reporting(
    progress: ProgressArgument, total: int, label: str
) -> Iterator[Callable[[int], object] | None]:
    """Yields what takes the bytes done so far. Success ends with all of them."""
    if not progress:
        yield None
    elif callable(progress):
        progress(0, total)
        highest = 0

        def report(done: int) -> None:
            nonlocal highest
            highest = min(max(highest, done), total)
            progress(highest, total)

        yield report
        progress(total, total)
    else:
        from tqdm.auto import tqdm

        with (
            tqdm(total=total, desc=label, unit="B", unit_scale=True) as bar,
            reporting(lambda done, _: bar.update(done - bar.n), total, label) as to_bar,
        ):
            yield to_bar
