import json
from statistics import fmean

import pytest

from shardwise import serve
from tests.report.pages import LOAD, MOST_BYTES, write_page

SETTINGS = {"device": "h100-sxm", "input_tokens": 200, "output_tokens": 16}


def test_curves_agree_with_the_simulation_and_do_not_change_it():
    settings = SETTINGS | {"request_rate": 100, "num_requests": 300}
    plain, result = (serve.simulate("llama-3.1-8b", curves=on, **settings) for on in (False, True))
    curves = result._curves
    assert plain._curves is None
    assert result.to_dict() == plain.to_dict()
    assert curves.quantiles_ms["ttft_ms"][900] == pytest.approx(result.ttft_ms.p90)
    in_flight = fmean(curves.waiting) + fmean(curves.running)
    assert in_flight == pytest.approx(result.requests_per_s * result.e2e_ms.mean / 1e3, rel=0.05)
    assert max(curves.kv_use["both"]) == pytest.approx(result.pools[0].kv_use_peak, rel=0.1)
    [own] = (each for each in curves.loads if each.requests_per_s == pytest.approx(curves.requests_per_s))
    assert own.tpot_ms.p90 == pytest.approx(result.tpot_ms.p90)
    assert curves.loads[0].tpot_ms.p90 < own.tpot_ms.p90 < curves.loads[-1].tpot_ms.p90


def test_a_page_does_not_grow_with_the_requests(tmp_path):
    command = f"serve simulate {LOAD} --load offline --max-seqs 64 --num-requests"
    few, many = (write_page(tmp_path, f"{command} {count}").path.stat().st_size for count in (100, 10_000))
    assert many < few + 20_000 < MOST_BYTES


def test_each_side_of_a_disaggregated_deployment_has_its_kv_use(tmp_path):
    page = write_page(
        tmp_path, f"serve simulate {LOAD} --mode disaggregated --concurrency 4 --output-tokens 2"
    )
    lines = page.figure("KV cache in use, on the fullest engine")["data"]
    assert {line["name"] for line in lines if max(line["y"]) > 0} == {"prefill", "decode"}


def test_a_plans_page_marks_its_targets_and_its_place_by_the_front(tmp_path, capsys):
    options = "--devices 1 --ttft-ms 100 --tpot-ms 12 --top 1 --workers 1 --json"
    page = write_page(tmp_path, f"serve plan {LOAD} {options}")
    best = json.loads(capsys.readouterr().out)["plans"][0]
    front, star = page.figure("The Pareto front")["data"]
    assert len(front["x"]) > 1
    assert front["x"] == sorted(front["x"])
    assert front["y"] == sorted(front["y"], reverse=True)
    assert star["y"] == pytest.approx([best["tokens_per_s_per_device"]], rel=1e-5)
    assert page.figures[1]["data"][0]["x"][900] == pytest.approx(best["ttft_ms"]["p90"], rel=1e-5)
    assert [page.figure(name)["layout"]["shapes"][-1]["y0"] for name in ("TTFT", "TPOT")] == [100, 12]


def test_a_page_says_when_no_target_is_met(tmp_path):
    page = write_page(tmp_path, f"serve plan {LOAD} --devices 1 --tpot-ms 0.01 --workers 1", status=1)
    assert page.answer.startswith("No deployment meets the targets. The TPOT target")
