"""Run tables, configs, probe lists and training data, as people have them."""

import json

import pytest

from shardwise import InputError
from shardwise.files import read_text
from shardwise.formats import large_files
from shardwise.formats.corpus import MAX_CORPUS_BYTES, read_corpus
from shardwise.formats.probe_list import read_probe_list
from shardwise.formats.run_table import append_run
from shardwise.models.catalogue import load_model
from shardwise.models.huggingface import model_from_config
from tests.support import DENSE

ROW = {"model": "=b", "step_time_s": 2}


def test_a_run_joins_the_columns_that_a_spreadsheet_spelt_otherwise(tmp_path):
    path = tmp_path / "runs.csv"
    path.write_bytes("\ufeff\r\nModel,Step Time S,Owner\r\n,,\r\na,1.5,me\r\n".encode())
    append_run(path, ROW)
    assert path.read_text() == "model,step_time_s,Owner\na,1.5,me\n'=b,2,\n"


@pytest.mark.parametrize("rows", ["", "a,1.5\n"])
def test_a_title_is_never_written_over(tmp_path, rows):
    path, text = tmp_path / "runs.csv", f"Our runs\nmodel,step_time_s\n{rows}"
    path.write_text(text)
    with pytest.raises(InputError, match="its header first"):
        append_run(path, ROW)
    assert path.read_text() == text


def test_a_probe_list_may_spell_its_keys_freely(tmp_path):
    (tmp_path / "probes.json").write_text('\ufeff[{"Name": "A", "TP": "2",\r\n"Seq Len": "8K"}]', "utf-8")
    assert read_probe_list(tmp_path / "probes.json", 8, 4096) == [("A", {"tp": 2, "seq_len": 8192})]


def test_a_conversation_may_spell_its_keys_in_any_case(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"Messages": [{"Role": "user", "Content": "Hi"}]}')
    assert read_corpus(tmp_path / "a.jsonl") == [[{"role": "user", "content": "Hi"}]]


def test_packed_training_data_is_named_as_such(tmp_path):
    with pytest.raises(InputError, match="plain text or JSON Lines"):
        read_corpus(tmp_path / "a.jsonl.gz")


@pytest.mark.parametrize(
    ("read", "limit"),
    [(read_text, 2**24), (read_corpus, MAX_CORPUS_BYTES), (large_files.read_all, large_files.MAX_BYTES)],
)
def test_a_file_past_its_limit_is_refused_unread(tmp_path, read, limit):
    with (tmp_path / "large.txt").open("wb") as file:
        file.write(b"\xff")
        file.truncate(limit + 1)
    with pytest.raises(InputError, match="larger than the limit"):
        read(tmp_path / "large.txt")


def test_a_configs_keys_may_have_any_letter_case(tmp_path):
    (tmp_path / "model.json").write_text(json.dumps({key.title(): value for key, value in DENSE.items()}))
    assert load_model(str(tmp_path / "model.json")).layers == model_from_config(DENSE, "model").layers
