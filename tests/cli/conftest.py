import json

import pytest

from fastmove.cli import main


@pytest.fixture
def run(capsys):
    def call(*arguments):
        code = main(["--json", *map(str, arguments)])
        return code, json.loads(capsys.readouterr().out)

    return call


@pytest.fixture
def put(tmp_path):
    def write(data, name="file"):
        (tmp_path / name).write_bytes(data)
        return str(tmp_path / name)

    return write
