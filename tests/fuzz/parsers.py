"""An atheris target for the Python parsers. From the top of the repository:

    pip install atheris
    python -m tests.fuzz.parsers build/corpus -max_total_time=600 -timeout=10 -rss_limit_mb=2048

The directory is given seeds first, and the options go to libFuzzer. To replay a failure, name its
file instead. `--pickles DIRECTORY` only writes seeds, for scan_fuzzer.cpp.
"""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["fastmove"]):
    from . import properties


def write_seeds(directory, seeds):
    Path(directory).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        Path(directory, f"seed-{number}").write_bytes(seed)


def main():
    if sys.argv[1] == "--pickles":
        files = [
            properties.saved(obj, pickle_protocol=protocol)
            for obj in properties.objects()
            for protocol in (2, 5)
        ]
        write_seeds(sys.argv[2], [properties.unzipped(file)["data.pkl"] for file in files])
        return
    checks, seeds = zip(*properties.Targets().all.values())
    if not Path(sys.argv[1]).is_file():
        # An input's first byte picks its check.
        write_seeds(sys.argv[1], [bytes([i]) + seed for i, own in enumerate(seeds) for seed in own])

    def check(data):
        if data:
            checks[data[0] % len(checks)](data[1:])

    atheris.Setup(sys.argv, check)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
