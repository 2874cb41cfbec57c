"""Questions that a format would garble, and what counts as seen."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from actcache import ActcacheError
from actcache.heads import calibrate, evaluate, train
from tests.conftest import questions_in
from tests.heads.conftest import CHOICE, NOUL, SCORE, new_head


def asked(count, start=0, **more):
    return [{"state_text": f"text {start + n}", "question": NOUL, "label": n % 2} | more for n in range(count)]


def test_parquet_cannot_merge_two_rows_options(tmp_path):
    rows = [
        {"state_text": "a", "question": CHOICE | {"criteria": {a: "x", b: "y"}}, "label": 1} for a, b in ("pq", "rs")
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    with pytest.raises(ActcacheError, match="merge the rows' maps"):
        questions_in(tmp_path / "a.parquet", tmp_path)


def test_a_label_is_an_index_or_a_name_and_never_a_guess(tmp_path):
    counting = CHOICE | {"criteria": ["1", "2", "3"]}
    rows = [
        {"state_text": "a", "question": question, "label": label}
        for question, label in ((counting, 2), (counting, "2"), (SCORE, "all"))
    ]
    assert [query.label for query in questions_in(rows, tmp_path)] == [2, 1, 3]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("state_text", "question", "label"), ("a", json.dumps(counting), 2)])
    with pytest.raises(ActcacheError, match="an index or a name"):
        questions_in(tmp_path / "a.csv", tmp_path)


def test_one_state_under_two_names_stays_on_one_side(tiny, tmp_path):
    records = asked(40) + [record | {"image_id": n} for n, record in enumerate(asked(40))]
    training = train(tiny("llama"), records, steps=1, dtype="float32").training
    assert (len(training.unseen(questions_in(records, tmp_path))), training.seen.shared) == (8, [])
    renamed = questions_in(asked(40, group=training.test_groups[0]), tmp_path)
    assert len(training.unseen(renamed)) == 4


def test_calibration_and_evaluation_claim_only_what_they_measured(tiny):
    head = new_head(tiny("llama"))
    head.training.temperatures = {"choice": 1.5, "score": 2.5, "noul": 3.5}
    found = calibrate(head, asked(40))["temperatures"]
    assert (found["choice"], found["score"], found["noul"] == 3.5) == (1.5, 2.5, False)
    assert evaluate(head, asked(4, 100), n_permutations=2)["flip_rate"] is None


def test_an_image_in_a_column_that_is_not_read_is_an_error(tmp_path):
    assert len(questions_in(asked(1, source="a survey"), tmp_path)) == 1
    with pytest.raises(ActcacheError, match="`scan` is not read"):
        questions_in(asked(1, scan="a.png"), tmp_path)
