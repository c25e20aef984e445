import json

import pytest

from shardwise.errors import InputError
from shardwise.formats.load import workload_from
from tests.support import SHARED, needs_shared

HEADER = "time_s,input_tokens,output_tokens\n"
PLAIN = HEADER + "10,100,1\n12,200,2\n16,300,3\n"
HASHED = "".join(
    json.dumps({"timestamp": time, "input_length": tokens, "output_length": 5, "hash_ids": hashes}) + "\n"
    for time, tokens, hashes in [(1500, 1024, [0, 2]), (0, 600, [0, 1])]
)


@pytest.fixture
def replay(tmp_path):
    def read(text, **settings):
        path = tmp_path / "trace.txt"
        path.write_text(text)
        return workload_from({"trace": str(path)} | settings)

    return read


def at(*times, column="timestamp"):
    return f"{column};input_tokens;output_tokens\n" + "".join(f"{time};1;1\n" for time in times)


@needs_shared
@pytest.mark.parametrize(
    ("name", "count", "first", "next_s"),
    [
        ("azure_llm_2023_code.csv", 2000, (4808, 10), 0.052),
        ("azure_llm_2023_conv.csv", 2000, (374, 44), 4.314579),
        ("burstgpt_format_only.csv", 3, (472, 18), 40),
        ("mooncake_conversation.jsonl", 1100, (6758, 500), 3),
    ],
)
def test_published_formats(name, count, first, next_s):
    workload = workload_from({"trace": str(SHARED / "inputs/traces" / name)})
    assert (len(workload), workload.notes) == (count, ())
    assert (workload.input_tokens[0], workload.output_tokens[0]) == first
    assert next(filter(None, workload.arrivals_s)) == pytest.approx(next_s)
    assert bool(workload.hashes) == name.startswith("mooncake")


@pytest.mark.parametrize(
    ("settings", "arrivals_s", "slots"),
    [
        ({}, [0, 2, 6], None),
        ({"rate_multiplier": 2, "num_requests": 2}, [0, 1], None),
        ({"load": "even", "request_rate": 1}, [0, 1, 2], None),
        ({"load": "offline"}, [0, 0, 0], None),
        ({"concurrency": 2}, [0, 0, 0], 2),
        ({"load": "static", "concurrency": 2}, [0, 0], None),
    ],
)
def test_a_trace_under_each_load(replay, settings, arrivals_s, slots):
    workload = replay(PLAIN, **settings)
    assert (workload.arrivals_s, workload.concurrency, workload.notes) == (arrivals_s, slots, ())
    assert workload.input_tokens == [100, 200, 300][: len(arrivals_s)]


def test_times_are_needed_only_to_replay(replay):
    text = "Prompt Tokens,Completion Tokens\n5,6\n"
    assert replay(text, request_rate=1).output_tokens == [6]
    with pytest.raises(InputError, match=r"no column for time.*--request-rate"):
        replay(text)


@pytest.mark.parametrize(
    ("text", "gap_s", "note"),
    [
        (at(100, 350, column="arrival_ms"), 0.25, None),
        (at(100, 350, column="Time (ms)"), 0.25, None),
        (at("0,5", "1,75", column="time_s"), 1.25, None),
        (at(100, 350), 250, "in seconds"),
        (at(1700000000000, 1700000000250), 0.25, "in milliseconds"),
        (at("2024-01-31T23:59:59Z", "2024-02-01T01:00:00.5+01:00"), 1.5, None),
        (at("31.01.2024 23:59:59", "01.02.2024 00:00:00,5"), 1.5, None),
        (at("1/31/24 11:59:59 PM", "2/1/24 12:00:01 AM"), 2, None),
        (at("2024/1/31 9:00:01", "2024/1/31 9:00:03"), 2, None),
        (at("Wed, 31 Jan 2024 09:00:01 GMT", "Wed, 31 Jan 2024 09:00:03 GMT"), 2, None),
        (at("January 31, 2024 9:00:01", "February 1, 2024 9:00:01"), 86400, None),
        (at("2024-01-31 09:00", "2024-01-31 09:01"), 60, "no seconds"),
    ],
)
def test_spellings_of_time(replay, text, gap_s, note):
    workload = replay(text)
    assert workload.arrivals_s == [0, gap_s]
    assert [note in each for each in workload.notes] == [True] * bool(note)


def test_lengths_with_thousands_commas(replay):
    assert replay(HEADER + '0,"1,087",1\n1,"2,000",1\n').input_tokens == [1087, 2000]
    with pytest.raises(InputError, match="line 2: isl 2,000 could be"):
        replay("time;isl;osl\n0;2,000;1\n")


def test_what_is_mended_is_noted(replay):
    workload = replay(HEADER + "9,1,1\n0,7,0\n4,2,2\n4,3,3\n", num_requests=5)
    assert (workload.arrivals_s, workload.input_tokens) == ([0, 0, 5], [2, 3, 1])
    for note, words in zip(workload.notes, ("1 of its rows", "sorted", "only 3 of the 5"), strict=True):
        assert words in note


def test_hashes_follow_their_requests_unless_caching_is_set_otherwise(replay):
    workload = replay(HASHED)
    assert (workload.arrivals_s, workload.hashes) == ([0, 1.5], [(0, 1), (0, 2)])
    assert replay(HASHED.replace("[0, 1]", '["0", 1.0]')).hashes == workload.hashes
    assert replay(HASHED, prefix_caching=False).hashes is None
    workload = replay(HASHED, prefix_hit_rate=0.5)
    assert (workload.hashes, workload.prefix_hit_rate) == (None, 0.5)
    with pytest.raises(InputError, match=r"line 2: 2 hashes for 600 .*--hash-tokens"):
        replay(HASHED, hash_tokens=16)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A title\n" + PLAIN + "\n17,many,1\n", "line 7: input_tokens is many"),
        (PLAIN + "17,1,-3\n", "line 5: output_tokens is -3"),
        (PLAIN + "17,1.5,3\n", "line 5: input_tokens is 1.5"),
        (PLAIN + "17,1e30,3\n", "line 5: input_tokens is 1e30"),
        (PLAIN + ",1,3\n", "line 5: time_s is empty"),
        (PLAIN + "nan,1,3\n", "line 5: time_s is nan"),
        (PLAIN + "1e15,1,3\n", "line 5: time_s is 1e15"),
        (HASHED + '\n{"timestamp": 1, "input_length": 1}\n', "line 4: output_length is empty"),
        (HASHED.replace("[0, 1]", '["a", 1]'), "line 2: hash_ids is"),
        ('[{"time": 0, "isl": "x", "osl": 1}]', "record 1: isl is x"),
        (at("01/02/2024 10:00:01"), "line 2: timestamp is 01/02/2024 10:00:01, .* day or the month"),
        (at("2024-01-31 10:00:01", "2024-02-31 10:00:01"), "line 3: timestamp is 2024-02-31"),
        (at("2024-01-31 10:00:01", "2024-01-31 10:00:01Z"), "line 3: .* time zone"),
        (at(20240131100001), "line 2: .* may be a date"),
        (at(45366.5, 45366.50002894), "line 2: .* may be a date"),
        ("time,isl,input_tokens,osl\n0,1,1,1\n", "both isl and input_tokens"),
        (HEADER, "no request"),
    ],
)
def test_a_fault_names_its_place(replay, text, message):
    with pytest.raises(InputError, match=f"trace.txt.*{message}"):
        replay(text)
