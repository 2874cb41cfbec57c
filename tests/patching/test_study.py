"""The protocol of `actcache patch`, beside plain transcriptions of it."""

import json
import signal
import subprocess
import sys
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import actcache
from actcache import ActcacheError
from actcache.patching import controls, study, sweep
from actcache.patching.groups import token_groups
from actcache.patching.head_sets import head_sets
from actcache.patching.recovery import recovery_table
from tests.cli.test_commands import run
from tests.conftest import sentences
from tests.patching.brute import Brute
from tests.test_ranks import finish, torchrun, write_data

TEXTS = [record["text"] for record in sentences(48, seed=3, longest=4)]
PAIRS = [
    {"recipient": f"{n}: {TEXTS[2 * n]}", "donor": f"{n}: {TEXTS[2 * n + 1]}", "answer_ids": [70, 90]}
    for n in range(24)
]


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    variants = actcache.data.make_shapes(tmp_path_factory.mktemp("shapes"), 6)
    actcache.data.make_pairs(variants, variants.parent / "pairs.jsonl")
    return variants.parent


@pytest.fixture(scope="module")
def studied(loaded):
    return study(loaded("gemma2"), PAIRS, all_pairs=True)


def test_only_pairs_with_both_answers_right_are_patched_in_both_directions(loaded, tiny):
    brute = Brute(tiny("llama"))

    def prefers_donors(text):
        logits = brute.logits(brute.inputs({"text": text}))
        return logits[90] > logits[70]

    right = [
        n for n, pair in enumerate(PAIRS) if prefers_donors(pair["donor"]) and not prefers_donors(pair["recipient"])
    ]
    result = study(loaded("llama"), PAIRS, sites="stage")
    assert 0 < len(right) < len(PAIRS)
    assert pc.unique(result.cells["pair"]).to_pylist() == right + [n + len(PAIRS) for n in right]
    assert f"from {2 * len(right)} of 48 pairs" in result.summary()[0]
    reverse = {"recipient": PAIRS[right[0]]["donor"], "donor": PAIRS[right[0]]["recipient"], "answer_ids": [90, 70]}
    found = result.cells.filter(pc.field("pair") == right[0] + len(PAIRS))
    assert np.allclose(found["value"], sweep(loaded("llama"), reverse, sites="stage").cells["value"], atol=1e-4)
    assert len(study(loaded("llama"), [PAIRS[right[0]], reverse], sites="stage").pairs) == 2
    with pytest.raises(ActcacheError, match=r"right in none of the 2 pairs.*all_pairs=True"):
        study(loaded("llama"), [reverse | {"answer_ids": [70, 90]}])


def test_recovery_is_a_ratio_of_means_with_an_interval_over_groups():
    rng = np.random.default_rng(0)
    gaps = rng.uniform(0.1, 5, 40)
    moves = gaps * rng.normal(0.5, 0.3, 40)

    def recovery(copies):
        columns = {
            "pair": np.arange(40 * copies),
            "layer": np.zeros(40 * copies, int),
            "flipped": np.tile(moves > 1, copies),
        }
        columns |= {"recipient": np.full(40 * copies, -1.0), "donor": np.tile(gaps - 1, copies)}
        cells = pa.table(columns | {"value": np.tile(moves - 1, copies)})
        return recovery_table(cells, [str(n % 40) for n in range(40 * copies)], ["layer"]).to_pylist()[0]

    draws = rng.integers(0, 40, (4000, 40))
    low, high = np.percentile(moves[draws].sum(1) / gaps[draws].sum(1), [2.5, 97.5])
    for row in map(recovery, (1, 10)):  # Copies within a group add no certainty.
        assert row["recovery"] == pytest.approx(moves.mean() / gaps.mean())
        assert (row["ci_low"], row["ci_high"]) == pytest.approx((low, high), abs=0.015)
        assert row["flip_rate"] == pytest.approx((moves > 1).mean())


def test_a_random_donor_is_another_groups(studied, loaded):
    row = studied.pairs.to_pylist()[3]
    number, member = row["random_donor"].split(", ")[-2:]
    number = int(number.split()[-1]) - 1
    assert number != 3
    expected = sweep(loaded("gemma2"), PAIRS[3] | {"donor": PAIRS[number][member]}).cells
    found = studied.controls.filter(pc.field("pair") == 3)
    assert np.allclose(found["value"], expected["value"], atol=1e-4)
    assert found["donor"] == studied.cells.filter(pc.field("pair") == 3)["donor"]


def test_heads_are_chosen_on_one_half_and_confirmed_on_the_other(studied, tiny):
    halves = studied.pairs["half"].to_pylist()
    assert halves[:24] == halves[24:] and Counter(halves) == {"discovery": 24, "confirmation": 24}
    assert {halves[n] for n in studied.head_sets["pair"].to_pylist()} == {"confirmation"}
    moves, gap = Counter(), 0
    for row in studied.cells.filter(pc.field("site") == "head").to_pylist():
        if halves[row["pair"]] == "discovery":
            moves[row["layer"], row["head"]] += row["value"] - row["recipient"]
            gap += row["donor"] - row["recipient"]
    ranked = sorted(moves, key=lambda head: -moves[head] / gap)
    assert studied.settings["ranked_heads"] == ranked
    sets = head_sets(ranked, 0)
    assert all(Counter(n for n, _ in sets[4, draw]) == Counter(n for n, _ in ranked[:4]) for draw in range(21))
    assert len({frozenset(sets[2, draw]) for draw in range(21)}) > 1 or ranked[0][0] == ranked[1][0]
    brute, number = Brute(tiny("gemma2")), halves.index("confirmation")
    recipient, donor = (brute.inputs({"text": PAIRS[number][member]}) for member in ("recipient", "donor"))
    donated = brute.read(donor, [("head", layer) for layer in range(4)])
    for row in studied.head_sets.filter(pc.field("pair") == number).to_pylist()[::7]:
        logits = brute.patched(recipient, donated, [("head", *head, [-1], [-1]) for head in sets[row["k"], row["set"]]])
        assert row["value"] == pytest.approx((logits[90] - logits[70]).item(), abs=1e-4)
    assert studied.top_heads["k"].to_pylist() == [1, 2, 4, 8]


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_direct_effects_sum_to_the_logit_difference(family, loaded, tiny):
    direct = study(loaded(family), PAIRS[:1], all_pairs=True).direct.filter(pc.field("pair") == 0)
    brute = Brute(tiny(family))
    stages = brute.read(brute.inputs({"text": PAIRS[0]["recipient"]}), [("stage", 0), ("stage", 4)])
    first, final = stages["stage", 0][-1], stages["stage", 4][-1]
    unembedding = brute.model.get_output_embeddings().weight

    def size(h):
        return h.std() if family == "gpt2" else h.norm()

    def linear_part(h):
        return ((brute.norm(h) - brute.norm(0 * h)) @ (unembedding[70] - unembedding[90])).item()

    def total(site):
        return pc.sum(direct.filter(pc.field("site") == site)["logit"]).as_py()

    embedding = linear_part(first) * (size(first) / size(final)).item()
    assert embedding + total("attention") + total("mlp") == pytest.approx(linear_part(final), abs=2e-3)
    biases = sum(brute.attention(layer).c_proj.bias for layer in range(4)) if family == "gpt2" else None
    rest = 0 if biases is None else linear_part(biases) * (size(biases) / size(final)).item()
    assert total("head") + rest == pytest.approx(total("attention"), abs=2e-3)


def test_the_groups_of_a_multiple_choice_prompt(loaded):
    model = loaded("llama")
    prompt = "Like this:\nA. no\nB. yes\nIs vitamin A. red?\nA. a cat\nB. plan B. Yes\nAnswer:"
    record = {"prompt": prompt, "labels": ["A", "B"], "correct_index": 0, "question": "Is vitamin A. red?"}
    with model.trace(record | {"option_contents": ["a cat", "plan B. Yes"]}, prefill=""):
        pass
    (tokens,), (encoded,) = model.batch.tokens, model.batch.prompts
    groups = token_groups(encoded, model.checkpoint.encoder.tokenizer)
    said = {name: "".join(tokens[at] for at in groups[name]) for name in ("question", "labels", "options")}
    assert said == {"question": "Is vitamin A. red?", "labels": "AB", "options": "a catplan B. Yes"}
    assert groups["labels"][0] > groups["question"][-1]


def test_the_command_on_variants_and_on_vlm_mcqas_contrasts(shapes, tiny, tmp_path):
    options = ["--all-pairs", "--positions", "groups", "--layers", "1,3"]
    output = run("patch", tiny("idefics3"), shapes / "pairs.jsonl", "-o", tmp_path / "ours", *options).output
    assert "from 48 of 48 pairs" in output and "random donor" in output and "top heads" in output
    metrics = json.loads((tmp_path / "ours/metrics.json").read_text())
    assert {path.name for path in (tmp_path / "ours").iterdir()} == {*metrics["files"], "metrics.json"}
    cells = pq.read_table(tmp_path / "ours/cells.parquet")
    assert set(cells["where"].to_pylist()) == {"image", "question", "options", "labels", "last"}
    assert "pass --overwrite" in run("patch", tiny("idefics3"), shapes / "pairs.jsonl", "-o", tmp_path / "ours").output
    contrasts = [
        {f"{member}_variant_id": pair[member]["variant_id"] for member in ("recipient", "donor")}
        | {"contrast_id": pair["id"], "contrast_type": "position", "pair_id": None}
        for pair in rows_of(shapes / "pairs.jsonl")[:4]
    ]
    listed = write_data(shapes / "contrasts.jsonl", [*contrasts, contrasts[0] | {"contrast_type": "random_pair"}])
    command = ["patch", tiny("idefics3"), listed, "-o", tmp_path / "theirs", *options]
    assert "has the contrasts position, random; choose one" in run(*command).output
    assert "from 4 of 4 pairs" in run(*command, "--contrast", "position").output
    theirs = pq.read_table(tmp_path / "theirs/cells.parquet")
    assert np.allclose(theirs["value"], cells["value"][: len(theirs)], atol=1e-4)
    output = run("knockout", tiny("idefics3"), shapes / "variants.jsonl", "-o", tmp_path / "knockout").output
    assert "288 cells" in output and (tmp_path / "knockout/knockout.png").exists()


def test_a_bad_pair_stops_the_run_or_is_counted(loaded):
    pairs = [*PAIRS[:3], PAIRS[3] | {"answer_ids": [5, 5]}]
    with pytest.raises(ActcacheError, match=r"both of its answers.*skip_bad=True"):
        study(loaded("llama"), pairs, all_pairs=True)
    result = study(loaded("llama"), pairs, all_pairs=True, skip_bad=True)
    assert "Pairs left out: 2, since both of its answers are 5" in result.summary()[1]


def assert_same_files(folder, expected):
    for name in expected.TABLES:
        found = pq.read_table(folder / f"{name}.parquet")
        for ours, theirs in zip(found.columns, getattr(expected, name).columns, strict=True):
            if pa.types.is_floating(ours.type):
                assert np.allclose(ours.to_numpy(), theirs.to_numpy(), atol=1e-2, rtol=1e-2, equal_nan=True), name
            elif name != "pairs":
                assert ours == theirs, name


KILLED = """
import os, itertools, actcache.cli, actcache.patching.controls as c
patch, calls = c.ControlledSweeper.patch, itertools.count()
c.ControlledSweeper.patch = lambda *given: patch(*given) if next(calls) < 5 else os.kill(os.getpid(), 9)
actcache.cli.main()
"""


def test_it_resumes_after_a_kill(studied, tiny, tmp_path, monkeypatch):
    pairs = write_data(tmp_path / "pairs.jsonl", PAIRS)
    words = ["patch", tiny("gemma2"), pairs, "-o", tmp_path / "out", "--all-pairs", "--dtype", "float32"]
    assert subprocess.run([sys.executable, "-c", KILLED, *words], check=False).returncode == -signal.SIGKILL
    patch, calls = controls.ControlledSweeper.patch, []
    monkeypatch.setattr(controls.ControlledSweeper, "patch", lambda *given: calls.append(1) or patch(*given))
    assert run(*words).exit_code == 0
    assert len(calls) == 8 - 5
    assert_same_files(tmp_path / "out", studied)


def test_another_metric_does_not_resume_from_this_ones_cells(loaded, tmp_path, monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(actcache.patching.Sweep, "publish", lambda *_: 1 / 0)
        sweep(loaded("llama"), PAIRS[0], tmp_path, sites="stage", metric=lambda logits: logits[5])
    found = sweep(loaded("llama"), PAIRS[0], tmp_path, sites="stage", metric=lambda logits: logits[6])
    assert found.cells == sweep(loaded("llama"), PAIRS[0], sites="stage", metric=lambda logits: logits[6]).cells


def test_two_ranks_give_what_one_does(studied, tiny, tmp_path):
    pairs = write_data(tmp_path / "pairs.jsonl", PAIRS)
    words = ["patch", tiny("gemma2"), pairs, "-o", tmp_path / "out", "--all-pairs", "--dtype", "float32"]
    assert finish(torchrun("-m", "actcache", *words)).count("Wrote") == 1
    assert_same_files(tmp_path / "out", studied)


def test_a_custom_metric_does_not_cancel_between_a_pair_and_its_reverse(loaded):
    default = study(loaded("llama"), PAIRS)
    custom = study(loaded("llama"), PAIRS, metric=lambda logits: logits[90] - logits[70])
    assert np.allclose(custom.recovery["recovery"], default.recovery["recovery"], atol=1e-3)
    assert custom.settings["ranked_heads"] == default.settings["ranked_heads"]


def test_a_metric_that_differs_only_in_what_it_refers_to_is_another(loaded, tmp_path, monkeypatch):
    def is_top(token):
        return lambda logits: float(logits.argmax() == token)

    top = int(sweep(loaded("llama"), PAIRS[0], metric=lambda logits: logits.argmax()).cells["recipient"][0].as_py())
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(actcache.patching.Sweep, "publish", lambda *_: 1 / 0)
        sweep(loaded("llama"), PAIRS[0], tmp_path, sites="stage", metric=is_top(top))
    assert (
        sweep(loaded("llama"), PAIRS[0], tmp_path, sites="stage", metric=is_top(top + 1)).cells["recipient"][0].as_py()
        == 0
    )


def test_a_shared_donor_is_never_its_own_control_and_a_split_may_not_cut_it(loaded):
    pairs = [pair | {"donor": "the same", "group": str(n)} for n, pair in enumerate(PAIRS[:9])]
    result = study(loaded("llama"), pairs, all_pairs=True, sites="stage", layers=[4])
    assert len(result.controls) and not np.isclose(result.controls["value"], result.controls["donor"], atol=1e-5).any()
    with pytest.raises(ActcacheError, match=r"row 2: it is tied .* to the records, row 1"):
        study(loaded("llama"), [pair | {"split": ["discovery", "confirmation"][n % 2]} for n, pair in enumerate(pairs)])


def test_a_patch_that_changes_nothing_flips_nothing(loaded):
    pairs = [pair | {member: pair[member] + "." for member in ("recipient", "donor")} for pair in PAIRS]
    (row,) = study(loaded("llama"), pairs, all_pairs=True, sites="stage", layers=[0]).recovery.to_pylist()
    assert (row["recovery"], row["flip_rate"]) == (0, 0)
