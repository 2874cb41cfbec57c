"""GPT-2's stages by positions, beside TransformerLens: python -m benchmarks.transformer_lens_peer PYTHON

TransformerLens needs an older transformers, so PYTHON is the interpreter of an environment that has it.
"""

import json
import subprocess
import sys
import time

import torch

RECIPIENT = "When John and Mary went to the shops, John gave the bag to"
DONOR = "Then Mary and John went to the shops, Mary gave the bag to"
ANSWERS = [" Mary", " John"]
ROUNDS = 2


def best_of(work):
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        values = work()
        times.append(time.perf_counter() - start)
    return min(times), values


@torch.no_grad()
def theirs():
    from importlib.metadata import version

    from transformer_lens import patching
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers("openai-community/gpt2")
    recipient, donor = model.to_tokens(RECIPIENT), model.to_tokens(DONOR)
    first, second = map(model.to_single_token, ANSWERS)

    def sweep():
        _, cache = model.run_with_cache(donor)
        return patching.get_act_patch_resid_pre(
            model, recipient, cache, lambda out: out[0, -1, second] - out[0, -1, first]
        )

    seconds, values = best_of(sweep)
    print(json.dumps({"version": version("transformer-lens"), "seconds": seconds, "values": values.flatten().tolist()}))


def ours(python):
    import tempfile

    import transformers

    import actcache
    from benchmarks.harness import GPT2, compare, describe_machine

    describe_machine()
    output = subprocess.run(
        [python, "-m", __spec__.name, "--theirs"], check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    peer = json.loads(output.splitlines()[-1])
    with tempfile.TemporaryDirectory() as folder:  # TransformerLens opens each text with a BOS, so this copy does too.
        transformers.AutoModelForCausalLM.from_pretrained(GPT2).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(GPT2, add_bos_token=True).save_pretrained(folder)
        model = actcache.load_model(folder, dtype="float32")
        pair = {"recipient": RECIPIENT, "donor": DONOR, "answers": ANSWERS}

        def sweep():
            model.learnt.pop("checked shapes", None)
            model.learnt.pop("checked branches", None)
            return actcache.patching.sweep(model, [pair], sites="stage", positions="each", layers="0-11").cells

        seconds, cells = best_of(sweep)
    compare(f"{len(cells)} cells", seconds, f"TransformerLens {peer['version']}", peer["seconds"])
    gap = max(abs(a - b) for a, b in zip(cells["value"].to_pylist(), peer["values"], strict=True))
    print(f"  the cells differ by at most {gap:.1e} logits")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    theirs() if sys.argv[1] == "--theirs" else ours(sys.argv[1])
