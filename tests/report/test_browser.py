from html import escape

import pytest

from shardwise.formats.table import write_table
from tests.report.pages import JOB, LOAD, needs_chromium, write_page
from tests.support import write_config

pytestmark = needs_chromium

NAMES = ("</script><img src=a.png>", "<b>%{x}&amp;</b>")


def assert_draws(page):
    body, console = page.drawn()
    assert console == []
    charts = body.split("<figure")[1:]
    assert len(charts) == len(page.figures) > 0
    assert all('class="point"' in chart or 'class="js-line"' in chart for chart in charts)
    return body


@pytest.mark.parametrize(
    "command",
    [
        f"train plan MODEL {JOB} --pp 2",
        f"serve simulate {LOAD} --request-rate 50 --num-requests 100 --ttft-ms 50",
    ],
    ids=["training", "serving"],
)
def test_a_page_draws_without_errors_or_requests(tmp_path, command):
    assert_draws(write_page(tmp_path, command.replace("MODEL", str(write_config(tmp_path)))))


def test_names_stay_text_in_tables_and_charts(tmp_path):
    job = {"model": "llama-3.1-8b", "device": "h100-sxm", "devices": 8, "seq_len": 4096, "global_batch": 16}
    rows = [{"id": name, "source": name, "step_time_s": 1.5, **job} for name in NAMES]
    write_table(tmp_path / "runs.csv", list(rows[0]), rows)
    body = assert_draws(write_page(tmp_path, f"train compare {tmp_path / 'runs.csv'}"))
    for name in NAMES:
        assert f">{escape(name)}</td>" in body
        assert f">{escape(name)}</text>" in body


def test_a_request_would_be_refused_and_noticed(tmp_path):
    page = write_page(tmp_path, f"train profile {write_config(tmp_path)} {JOB} --dry-run --probe-devices 1")
    page.path.write_text(page.path.read_text().replace("<h1>", '<img src="picture.png"><h1>'))
    assert any("Content Security Policy" in line for line in page.drawn()[1])
