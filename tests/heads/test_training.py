"""The objective, the training loop, calibration, evaluation and files."""

import json
import math
import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image

from actcache import ActcacheError
from actcache.heads import calibrate, evaluate, load, train
from actcache.heads.loop import Run
from actcache.heads.metrics import Predictions, fit_temperatures
from actcache.heads.objective import cross_entropy, policy_loss
from actcache.heads.sampling import draw
from tests.cli.test_commands import run
from tests.conftest import questions_in
from tests.heads.conftest import CHOICE, NOUL, QUESTIONS, SCORE, new_head

QUICK = {"dtype": "float32", "steps": 4, "batch": 4, "validate_every": 2}


def write_colours(folder, count, seed=0):
    """Each image is red or blue, and is asked about twice."""
    rng, lines = np.random.default_rng(seed), []
    for number in range(count):
        pixels = rng.integers(0, 60, (8, 8, 3), np.uint8)
        pixels[..., 2 * (number % 2)] += 190
        Image.fromarray(pixels).save(folder / f"{seed}-{number}.png")
        shared = {"image": f"{seed}-{number}.png", "label": number % 2}
        lines += [shared | {"question": question} for question in (CHOICE | {"criteria": ["r", "b"]}, NOUL)]
    (folder / f"{seed}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder / f"{seed}.jsonl"


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("colours"), 20)


def same_weights(first, second, tolerance=0.0):
    ours, theirs = (head.network.state_dict() | head.tuned for head in (first, second))
    return ours.keys() == theirs.keys() and all(torch.allclose(ours[name], theirs[name], 0, tolerance) for name in ours)


def test_the_objective_equals_a_naive_transcription():
    torch.manual_seed(0)
    counts, ordinal = [4, 2, 5, 1, 3], torch.tensor([True, False, False, True, True])
    present = torch.arange(5) < torch.tensor(counts)[:, None]
    logits = (4 * torch.randn(5, 5)).masked_fill(~present, -1e4).double().requires_grad_()
    targets, noise = (
        torch.randn(5, 5).masked_fill(~present, -math.inf).double().softmax(1),
        torch.randn(4, 5, 5).double(),
    )
    ours = (policy_loss(logits, targets, present, ordinal, noise) + cross_entropy(logits, targets)).mean()
    advantages, log_policies, entropies = [], [], []
    for row, count in enumerate(counts):
        own, t, rewards = logits[row, :count], targets[row, :count], []
        for epsilon in 0.3 * noise[:, row, :count]:
            z = own.detach() + epsilon - epsilon.mean()
            q = z.softmax(0)
            ranked = sum((q[: k + 1].sum() - t[: k + 1].sum()) ** 2 for k in range(count)) / (max(count, 2) - 1)
            logs = sum(t[k] * max(math.log(max(q[k], 1e-12)), -9.21) for k in range(count))
            rewards.append(logs + 0.75 * (t @ q) / q.norm() - (ranked if ordinal[row] else 0))
            log_policies.append(-((z - own) ** 2).sum() / (2 * 0.3**2))
        advantages += [reward - sum(rewards) / 4 for reward in rewards]
        entropies.append(-(t @ own.log_softmax(0)))
    advantage = torch.stack(advantages)
    expected = (
        -(advantage / (advantage.std() + 1e-6) * torch.stack(log_policies)).mean() + torch.stack(entropies).mean()
    )
    assert ours.item() == pytest.approx(expected.item())
    assert torch.allclose(*(torch.autograd.grad(loss, logits)[0] for loss in (ours, expected)))


def test_it_learns_from_the_image_and_is_saved_whole(tiny, tmp_path):
    data, other = write_colours(tmp_path, 160), write_colours(tmp_path, 40, seed=1)
    options = ["--epochs", 8, "--head-rate", 3e-3, "--backbone-rate", 3e-3, "--dtype", "float32"]
    assert run("laya", "train", tiny("idefics3"), data, "-o", tmp_path / "head", *options).exit_code == 0
    assert "leaving out 288" in run("laya", "eval", tmp_path / "head", data, "-o", tmp_path / "own").stdout
    run("laya", "eval", tmp_path / "head", other, "-o", tmp_path / "eval")
    metrics = json.loads((tmp_path / "eval/metrics.json").read_text())
    assert metrics["accuracy"] > 0.95
    assert metrics["shuffled_image_accuracy"] < 0.7
    answers = [json.loads(line) for line in run("laya", "predict", tmp_path / "head", other).stdout.splitlines()]
    assert [(row["id"], row["answers"]["question"]["choice"]) for row in answers[:4:2]] == [(0, "r"), (2, "b")]
    before = load(tmp_path / "head").training.temperatures
    assert "new, out of fold" in run("laya", "calibrate", tmp_path / "head", other).stdout
    assert set(before.values()) != {1.0}
    assert "calibrated on every one" in run("laya", "eval", tmp_path / "head", other, "-o", tmp_path / "again").stderr
    assert "--overwrite" in run("laya", "calibrate", tmp_path / "head", other).stderr


@pytest.mark.parametrize(("mode", "dtype"), [("head", "float32"), ("last-n", "bfloat16"), ("full", "float32")])
def test_an_interrupted_run_ends_as_a_whole_one_does(mode, dtype, tiny, colours, tmp_path, monkeypatch):
    options, step, taken = QUICK | {"train": mode, "dtype": dtype}, Run._step, []
    whole = train(tiny("idefics3"), colours, **options)

    def interrupted(run, number, pairs):
        taken.append(number)
        if taken == [1, 2, 3, 4]:
            raise KeyboardInterrupt
        return step(run, number, pairs)

    monkeypatch.setattr(Run, "_step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(tiny("idefics3"), colours, tmp_path, **options)
    train(tiny("idefics3"), colours, tmp_path, **options)
    again = load(tmp_path, dtype=dtype)
    assert (taken, again.history) == ([1, 2, 3, 4, 3, 4], whole.history)
    assert same_weights(again, whole)
    assert again.predict("a", QUESTIONS)["answers"] == whole.predict("a", QUESTIONS)["answers"]
    with pytest.raises(ActcacheError, match="does not have the weights"):
        load(tmp_path, backbone=tiny("idefics3", 1))


def test_accumulation_equals_one_large_batch(tiny, colours):
    options = QUICK | {"objective": "ce", "dropout": 0, "steps": 1}
    first, second = (
        train(tiny("idefics3"), colours, **options | sizes) for sizes in ({"batch": 6}, {"batch": 2, "accumulate": 3})
    )
    assert first.history[0] == pytest.approx(second.history[0], rel=1e-3)


def test_the_tower_runs_once_for_each_image(tiny, colours, monkeypatch):
    tower, calls = transformers.models.idefics3.modeling_idefics3.Idefics3VisionEmbeddings, []
    forward = tower.forward
    monkeypatch.setattr(tower, "forward", lambda *given, **named: calls.append(1) or forward(*given, **named))
    for mode in ("last-n", "full"):
        train(tiny("idefics3"), colours, **QUICK | {"steps": 6, "batch": 16, "train": mode})
    assert len(calls) == 2 * 18


def test_datasets_are_mixed_by_weight_in_random_orders(tmp_path):
    small = questions_in([{"state_text": str(n), "question": NOUL, "label": True} for n in range(3)], tmp_path)
    large = questions_in(
        [{"state_text": str(n // 4), "question": CHOICE, "label": "tan"} for n in range(400)], tmp_path
    )
    drawn = list(islice(draw([small, large], [1, 3], 0), 8000))
    assert sum(query in small for query, _ in drawn) == pytest.approx(2000, rel=0.1)
    assert len(Counter(tuple(order) for _, order in drawn)) == 2 + 6
    assert (small[0].target, large[0].target, large[0].state.text) == ((0, 1), (0, 0, 1), '{"context": "0"}')


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"label": 4}, "from 0 to 3"),
        ({"label": -1}, "from 0 to 3"),
        ({"label": True}, "from 0 to 3"),
        ({"label": None}, "no `label`"),
        ({"target": [1, 2]}, "4 numbers"),
        ({"target": [0, 0, 0, 0]}, "not all 0"),
        ({"target": [1, -1, 1, 1]}, "none negative"),
        ({"image": "gone.png"}, "does not exist"),
        ({"text": "a cat"}, "`text` is not read"),
        ({"state_text": "a cat", "image_path": "a.png"}, "`image_path` is not read"),
        ({"target": None, "questions": {"a": NOUL}, "labels": {"a": 1}, "targets": {"b": [1, 0]}}, "names 'b'"),
    ],
)
def test_a_bad_row_is_named_before_the_model_loads(change, message):
    good = {"question": SCORE, "label": 1, "target": [1, 2, 1, 0]}
    with pytest.raises(ActcacheError, match=f"row 2: .*{message}"):
        train(
            "no/model", [good | {"state_text": "a"}, good | {"state_text": None if "text" in change else "a"} | change]
        )


def test_temperatures_and_ece_on_known_answers():
    generator, count = torch.Generator().manual_seed(0), 20_000
    honest = 2 * torch.randn(count, 3, generator=generator).double()
    honest[::2, 2] = -math.inf
    labels = torch.multinomial(honest.softmax(1), 1, generator=generator)[:, 0]
    types = np.array(["noul", "choice"] * (count // 2))
    answers = Predictions(honest, torch.eye(3).double()[labels], labels, types).tempered([1 / 3, 2] * (count // 2))
    fitted = fit_temperatures(answers)
    assert (fitted["noul"], fitted["choice"]) == pytest.approx((3, 0.5), rel=0.05)
    assert "score" not in fitted
    top, right = answers.confidence, answers.correct
    bins = [(top > low / 15) & (top <= (low + 1) / 15) for low in range(15)]
    naive = sum(inside.mean() * abs(top[inside].mean() - right[inside].mean()) for inside in bins if inside.any())
    assert answers.summary()["ece"] == pytest.approx(naive)


def test_calibration_evidence_is_out_of_fold(tiny, monkeypatch):
    rng, head = random.Random(0), new_head(tiny("llama"))
    rows = [
        {"state": str(n), "questions": {"s": SCORE, "n": NOUL}, "labels": {"s": rng.randrange(4), "n": n % 2 == 0}}
        for n in range(50)
    ]
    head.training.temperatures["score"] = 0.01
    before = evaluate(head, rows)
    report = calibrate(head, rows)
    assert report["evidence"]["checkpoint"]["ece"]["mean"] == pytest.approx(before["ece"])
    assert report["evidence"]["ece_improvement"]["mean"] > 0.1
    assert len({tuple(fold.values()) for fold in report["fold_temperatures"]}) > 1
    assert head.training.temperatures == report["temperatures"]
    assert (before["shuffled_image_accuracy"], before["types"]["noul"]["level_error"]) == (None, None)


@pytest.mark.parametrize("full", [False, True])
def test_the_published_layout(full, tiny, images, tmp_path):
    base, config = tiny("idefics3"), transformers.AutoConfig.from_pretrained(tiny("idefics3"))
    config.text_config.num_hidden_layers = 2 if full else 4
    encoder = transformers.AutoModel.from_pretrained(base, config=config)
    layer = torch.nn.TransformerEncoderLayer(32, 1, 128, batch_first=True, norm_first=True)
    scorer = torch.nn.Sequential(
        torch.nn.LayerNorm(32), torch.nn.Linear(32, 32), torch.nn.GELU(), torch.nn.Linear(32, 1)
    )
    parts = {
        "type_emb": torch.nn.Embedding(3, 32),
        "scorer": scorer,
        "act_head": torch.nn.Sequential(torch.nn.Linear(36, 2)),
    }
    parts["head"] = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    theirs = torch.nn.ModuleDict(parts | ({"encoder": encoder} if full else {})).eval()
    weights = theirs.state_dict() | {"temperature": torch.ones(3)}
    safetensors.torch.save_file(weights, tmp_path / ("model.safetensors" if full else "head.safetensors"))
    if full:
        config.save_pretrained(tmp_path / "backbone")
        transformers.AutoProcessor.from_pretrained(base).save_pretrained(tmp_path / "processor")
    settings = {"backbone": "gone/away" if full else str(base), "option_attention": "bidirectional", "image_size": 32}
    settings |= {"temperature": [9, 1, 1], "temperature_by_options": {"choice:3-5": 0.05}}
    (tmp_path / "vlm_agent_config.json").write_text(json.dumps(settings))

    head = load(tmp_path)
    answer = head.predict({"image": images[2]}, {"q": CHOICE})["answers"]["q"]
    text = (
        "<bos><turn>user\n<image>\nchoice question: Which?<end><turn>assistant: Options:\n- red\n- blue: sky\n- tan\n"
    )
    sizes = {"do_image_splitting": False, "size": {"longest_edge": 2048}}
    inputs = transformers.AutoProcessor.from_pretrained(base)(
        text=text, images=[Image.open(images[2])], return_tensors="pt", **sizes
    )
    at = torch.arange(inputs["input_ids"].shape[1]).flip(0)
    sees = (at[:, None] <= at) | ((at[:, None] < 24) & (at < 24))
    inputs["attention_mask"] = torch.zeros(1, 1, *sees.shape).masked_fill(~sees, -1e30)
    h = theirs["head"](encoder(**inputs).last_hidden_state + theirs["type_emb"].weight[0])
    expected = (scorer(h[0, [-19, -7, -1]])[:, 0] / 0.05).softmax(0)
    assert list(answer["probabilities"].values()) == pytest.approx(expected.tolist(), abs=2e-4)
    assert "action" not in answer
    safetensors.torch.save_file(
        weights | {"other": torch.ones(1)}, tmp_path / ("model.safetensors" if full else "head.safetensors")
    )
    with pytest.raises(ActcacheError, match="other"):
        load(tmp_path)


def test_a_mistyped_option_stops_training_before_it_begins():
    with pytest.raises(ActcacheError, match="did you mean 'epochs'"):
        train("no/model", "no.jsonl", epoch=3)


@pytest.mark.parametrize("name", ["history.jsonl", "calibration.json", "network.safetensors"])
def test_a_users_file_in_the_output_is_never_replaced(name, colours, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ActcacheError, match="never replaced"):
        train("no/model", colours, tmp_path, overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_nll_of_a_confident_mistake_is_not_clipped():
    logits = torch.tensor([[0.0, 100.0]]).double()
    wrong = Predictions(
        logits, targets=torch.tensor([[1.0, 0.0]]).double(), labels=torch.tensor([0]), types=np.array(["score"])
    )
    assert wrong.summary() == pytest.approx({"questions": 1, "accuracy": 0, "nll": 100, "ece": 1, "level_error": 1})
