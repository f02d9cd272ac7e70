"""Calls a function of the suite in a new interpreter."""

from __future__ import annotations

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).parents[1]


def call(
    function: Callable,
    *arguments: Any,
    environment: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> Any:
    with tempfile.TemporaryDirectory() as directory:
        exchange = Path(directory) / "exchange"
        exchange.write_bytes(pickle.dumps((function, arguments)))
        command = [sys.executable, "-m", __name__, exchange]
        subprocess.run(command, cwd=CHECKOUT, env=environment, check=True, timeout=timeout)
        return pickle.loads(exchange.read_bytes())


if __name__ == "__main__":
    exchange = Path(sys.argv[1])
    function, arguments = pickle.loads(exchange.read_bytes())
    exchange.write_bytes(pickle.dumps(function(*arguments)))
