"""Files that released versions wrote. Add to them; never change them."""

from pathlib import Path

import pytest
import yaml

from shardwise import train

STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize("path", sorted(STORED.glob("plan-*.yaml")), ids=lambda path: path.name)
def test_a_stored_plan_opens_whole(path, tmp_path):
    stored = yaml.safe_load(path.read_text())
    train.estimate(from_file=path, save=tmp_path)
    again = yaml.safe_load((tmp_path / "plan.yaml").read_text())
    kept = stored.keys() - {"format_version", "predicted"}
    assert {key: again[key] for key in kept} == {key: stored[key] for key in kept}
