import json

import pytest

from rgkernels.cli import main


class Command:
    """Runs `rgkernels` in this process, on a terminal of 80 columns."""

    def __init__(self, capsys):
        self._capsys = capsys

    def _run(self, line, paths):
        try:
            status = main([*line.split(), *map(str, paths)])
        except SystemExit as stop:
            status = stop.code
        out, self.stderr = self._capsys.readouterr()
        return status, out

    def __call__(self, line, *paths):
        status, out = self._run(line, paths)
        assert status == 0, self.stderr
        return out

    def json(self, line, *paths):
        return json.loads(self(line.replace("bench", "bench --json --seconds 0.01", 1), *paths))

    def error(self, line, *paths):
        status, out = self._run(line, paths)
        assert status != 0
        assert not out
        assert self.stderr.count("\n") == 1
        return self.stderr


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    return Command(capsys)
