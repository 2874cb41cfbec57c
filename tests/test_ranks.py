"""Two gloo processes under torchrun give what one process gives."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch

import actcache
from actcache.heads.optimiser import Optimiser
from tests.conftest import sentences
from tests.extraction.test_resume import assert_same, stored_rows
from tests.heads.test_training import QUICK, write_colours

LAYA = QUICK | {"dropout": 0, "steps": 1, "batch": 5, "accumulate": 2, "train": "full", "checkpointing": True}
FITS = {"fast": {}, "sgd": {"recipe": "sgd", "steps": 5, "tokens_per_step": 64}}


def torchrun(*words, nodes=("--standalone",), each=2):
    command = [sys.executable, "-m", "torch.distributed.run", *nodes, f"--nproc-per-node={each}", *map(str, words)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.getcwd(), "CUDA_VISIBLE_DEVICES": ""}  # noqa: PTH109
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(launch, succeeds=True):
    output, _ = launch.communicate(timeout=600)
    assert (launch.returncode == 0) == succeeds, output
    return output


def two_nodes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return [
        ("--nnodes=2", f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}") for node in (0, 1)
    ]


def write_data(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def gradients_of_training(model, data, out, patch=setattr):
    found, step = {}, Optimiser.step

    def note(optimiser, *arguments):
        found.update({name: value.grad.clone() for name, value in optimiser.masters.items()})
        return step(optimiser, *arguments)

    patch(Optimiser, "step", note)
    actcache.heads.train(model, data, out, **LAYA)
    return found


def every_job(model, root):
    """What each rank of the launch runs."""
    from actcache.lenses.tuned import sgd

    sgd.BLOCK_ROWS, teacher, rows = 500, sgd.Teacher.of, []
    cache = actcache.extract(model, f"{root}/data.jsonl", f"{root}/cache", dtype="float32", skip_bad=True)
    for name, options in FITS.items():
        actcache.lenses.fit_tuned(cache, f"{root}/{name}", **options)
        rows.append([])
        sgd.Teacher.of = lambda z, *given, **named: (
            rows[-1].append(0 if named else len(z)) or teacher(z, *given, **named)
        )
    actcache.lenses.fit_template(cache, f"{root}/template")
    gradients = gradients_of_training(model, f"{root}/0.jsonl", f"{root}/head")
    torch.save((sum(rows[0]), gradients), f"{root}/rank{os.environ['RANK']}.pt")


@pytest.fixture(scope="module")
def launched(tiny, images, tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    shown = [{"prompt": f"Why {number}?", "image": image} for number in range(3) for image in images]
    write_data(root / "data.jsonl", [*shown, *sentences(120), {"text": "a" * 2000}, {"text": "b" * 2000}, {}])
    write_colours(root, 10)
    program = f"from tests.test_ranks import every_job; every_job({str(tiny('idefics3'))!r}, {str(root)!r})"
    finish(torchrun("--no-python", sys.executable, "-c", program))
    return root


def test_ranks_extract_disjoint_shares_and_keep_an_image_together(launched, loaded, tmp_path):
    cache = actcache.open(launched / "cache")
    alone = actcache.extract(loaded("idefics3"), launched / "data.jsonl", tmp_path, skip_bad=True)
    assert_same(cache, alone)
    assert (stored_rows(cache), cache.skipped, len(cache.skipped)) == (len(cache), alone.skipped, 3)
    shares = [
        {name for names in part.table("examples.parquet")["images"].to_pylist() for name in names}
        for part in cache.contents.parts
    ]
    assert sorted(map(len, filter(None, shares))) == [2, 2]


def test_ranks_fit_the_same_lenses(launched):
    cache = actcache.open(launched / "cache")
    alone = {name: actcache.lenses.fit_tuned(cache, **options) for name, options in FITS.items()}
    for name, lens in (alone | {"template": actcache.lenses.fit_template(cache)}).items():
        shared = actcache.lenses.load(launched / name)
        assert (shared.stages, shared.seen) == (lens.stages, lens.seen)
        assert all(
            torch.allclose(shared(cache.states(at), at), lens(cache.states(at), at), atol=1e-3) for at in lens.stages
        )
    rows = [torch.load(launched / f"rank{rank}.pt")[0] for rank in (0, 1)]
    assert min(rows) > 0
    assert sum(rows) == alone["sgd"].fit["train_tokens"]


def test_ranks_have_the_gradients_of_one_process(launched, tiny, monkeypatch):
    alone = gradients_of_training(tiny("idefics3"), launched / "0.jsonl", None, monkeypatch.setattr)
    for rank in (0, 1):
        _, shared = torch.load(launched / f"rank{rank}.pt")
        assert all(
            torch.allclose(shared[name], value, atol=1e-3 * value.abs().max() + 1e-6) for name, value in alone.items()
        )
    assert len(actcache.heads.load(launched / "head").history) == 1


def failing_alone():
    """Rank 1 fails while rank 0 waits for it in a collective."""
    from actcache.runtime.ranks import together

    def never(*_):
        raise AssertionError("under NCCL this would wait for the other rank")

    torch.distributed.destroy_process_group = never
    with together() as ranks, ranks.process_group(torch.device("cpu")):
        if ranks.rank:
            raise actcache.ActcacheError("the cause")
        torch.distributed.barrier()


def test_a_rank_that_fails_does_not_wait_for_its_group():
    program = "from tests.test_ranks import failing_alone; failing_alone()"
    output = finish(torchrun("--no-python", sys.executable, "-c", program), succeeds=False)
    assert "ActcacheError: the cause" in output
    assert "would wait" not in output


def dying(after):
    """The command line, in which rank 1 is killed once it has written some parts."""
    return (
        "import os, itertools, actcache.store.writer as w, actcache.cli as c; w.MAX_PART_EXAMPLES = 1; "
        "write, n = w.write_part, itertools.count(); "
        f"due = lambda: os.environ['RANK'] == '1' and next(n) == {after}; "
        "w.write_part = lambda *a: os.kill(os.getpid(), 9) if due() else write(*a); "
        "c.main()"
    )


def test_a_relaunch_with_other_ranks_finishes_after_a_kill(tiny, loaded, tmp_path):
    data = write_data(tmp_path / "data.jsonl", sentences(60))
    command = ["extract", tiny("llama"), data, "-o", tmp_path / "cache", "--dtype", "float32", "--batch-tokens"]
    finish(torchrun("--no-python", sys.executable, "-c", dying(4), *command, 1), succeeds=False)
    assert 0 < actcache.open(tmp_path / "cache").info()["missing"] < 60
    assert finish(torchrun("-m", "actcache", *command, 100, each=3)).count(" holds ") == 1
    cache = actcache.open(tmp_path / "cache")
    assert_same(cache, actcache.extract(loaded("llama"), data, tmp_path / "whole"))
    assert stored_rows(cache) == len(cache)
