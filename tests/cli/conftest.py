import json
import shlex

import pytest

from shardwise.cli import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(command))
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        return err if status == 2 else json.loads(out) if "--json" in command else out

    return run
