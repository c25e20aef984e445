"""A slip of the keyboard must not cost a user a file."""

import pytest

SERVE = "serve simulate llama-3.1-8b --device h100-sxm"


@pytest.mark.parametrize(
    "command",
    [
        "train compare mine --html mine",
        "serve compare mine --html ./mine",
        "calibrate other mine --html mine",
        "train estimate --from mine --device h100-sxm --timeline mine",
        "train plan mine --device h100-sxm --html link",
        f"{SERVE} --trace mine --requests-csv mine",
        f"{SERVE} --input-tokens 9 --output-tokens 9 --timeline mine --html mine",
    ],
)
def test_an_output_never_replaces_another_of_the_commands_files(run, tmp_path, command):
    (tmp_path / "mine").write_text("kept")
    (tmp_path / "link").symlink_to("mine")
    assert "would replace another" in run(command, status=2)
    assert (tmp_path / "mine").read_text() == "kept"


def test_an_earlier_output_is_replaced(run, tmp_path):
    (tmp_path / "out.csv").write_text("old")
    run(f"{SERVE} --input-tokens 9 --output-tokens 9 --request-rate 1k --requests-csv out.csv")
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 1001


def test_the_other_jobs_file_is_named_for_what_it_is(run):
    run(f"{SERVE} --input-tokens 9 --output-tokens 9 --num-requests 1 --save .")
    run("train estimate llama-3.1-8b --device h100-sxm --devices 8 --seq-len 1k --global-batch 8 --save .")
    assert "this is a deployment" in run("train estimate --from deployment.yaml", status=2)
    assert "this is a training plan" in run("serve simulate --from plan.yaml", status=2)
