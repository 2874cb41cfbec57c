"""Questions that a format would garble, and what counts as seen."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from actcache import ActcacheError
from actcache.heads import calibrate, evaluate, predict_file, train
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


STARS = {"type": "score", "instructions": "Stars?", "criteria": ["1", "2", "3", "4", "5"]}


def star_levels(labels, suffix, folder):
    """The labels' indices, once they are read back from a file of this kind."""
    path = folder / f"stars.{suffix}"
    with path.open("w", newline="") as file:
        if suffix == "csv":
            rows = [("a", json.dumps(STARS), label) for label in labels]
            csv.writer(file).writerows([("state_text", "question", "label"), *rows])
        else:
            file.writelines(json.dumps({"state_text": "a", "question": STARS, "label": n}) + "\n" for n in labels)
    return [query.label for query in questions_in(path, folder)]


@pytest.mark.parametrize(
    ("labels", "suffix"),
    [
        ([1, 2, 3, 4, 5], "csv"),
        ([1.0, 2.0, 3.0, 4.0, 5.0], "csv"),
        ([0, 1, 2, 3, 4], "csv"),
        (["1", "2", "3", "4", "5"], "jsonl"),
        (["0", "1", "2", "3", "4"], "jsonl"),
        ([0, 1, 2, 3, 4], "jsonl"),
    ],
)
def test_levels_that_are_numbers_are_never_shifted(labels, suffix, tmp_path):
    assert star_levels(labels, suffix, tmp_path) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("labels", "suffix", "message"),
    [
        ([1, 2, 3, 4], "csv", "an index or a name"),
        ([1.0, 2.0], "csv", "an index or a name"),
        (["0", "1", "5"], "jsonl", "an index or a name"),
        ([1, 2, 3, 4, 5], "jsonl", "from 0 to 4"),
    ],
)
def test_levels_that_are_numbers_are_refused_if_unclear(labels, suffix, message, tmp_path):
    with pytest.raises(ActcacheError, match=message):
        star_levels(labels, suffix, tmp_path)


@pytest.mark.parametrize(
    ("fields", "unread"),
    [
        ({"question": NOUL, "label": 1, "targets": [1, 3]}, "targets"),
        ({"questions": {"a": NOUL}, "labels": {"a": 1}, "target": [1, 3]}, "target"),
        ({"questions": {"a": NOUL}, "labels": {"a": 1}, "question": SCORE}, "question"),
    ],
)
def test_a_field_of_the_other_form_is_refused(fields, unread, tmp_path):
    with pytest.raises(ActcacheError, match=f"`{unread}` would not be read"):
        questions_in([{"state_text": "a"} | fields], tmp_path)


def test_a_record_with_no_state_is_refused_even_without_labels(heads):
    with pytest.raises(ActcacheError, match="no `image`, `state_text` or `state`"):
        list(predict_file(heads("llama"), [{"question": NOUL}]))
    (result,) = predict_file(heads("llama"), [{"id": "x", "question": NOUL, "state": {}}])
    assert (result["id"], result["answers"]) == ("x", heads("llama").predict(None, {"question": NOUL})["answers"])


def test_a_second_calibration_keeps_the_first_ones_temperatures_and_data(tiny):
    head = new_head(tiny("llama"))
    scores = asked(40, question=SCORE)
    first = calibrate(head, scores)["temperatures"]
    assert calibrate(head, asked(40, 100))["temperatures"]["score"] == first["score"] != 1
    assert evaluate(head, scores + asked(43, 100))["questions"] == 3
