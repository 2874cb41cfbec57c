"""Sweeps beside the usual loop: the tower once for each image, and then a batched decoder pass for each cell.

The tower and its connector are left out on both sides. actcache's time has all else, such as clean runs and checks. The
loop's passes all cost the same, so a sample of its cells is timed, and checked against actcache's.
"""

import json
import random
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pyarrow.compute as pc
import torch
import transformers
from PIL import Image

import actcache
from benchmarks.harness import SMOLVLM, compare

PAIRS = 4
PREFILL = " Answer:"
PEER_BATCH = 4
PEER_BATCHES = {False: 6, True: 2}
JOBS = {"all sites at the last token": {}, "stages by text positions": {"sites": "stage", "positions": "text"}}


@contextmanager
def clock(module):
    """Yields a list, which ends up holding the seconds that were spent outside the tower and its connector."""
    seconds = [0.0]

    def count(sign):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds[0] += sign * time.perf_counter()

    stopping = module.model.vision_model.register_forward_pre_hook(lambda *_: count(1))
    with stopping, module.model.connector.register_forward_hook(lambda *_: count(-1)):
        count(-1)
        yield seconds
        count(1)


def position_pairs(folder):
    """Each has an image of its own, and is patched in one direction, so no pair shares a clean run with another."""
    variants = actcache.data.make_shapes(folder, PAIRS, seed=5)
    actcache.data.make_pairs(variants, Path(folder, "pairs.jsonl"))
    pairs = list(map(json.loads, Path(folder, "pairs.jsonl").read_text().splitlines()))[::4]
    for pair in pairs:
        for member in ("recipient", "donor"):
            pair[member]["image"] = str(Path(folder, pair[member]["image"]))
    return pairs


class Loop:
    """transformers with hooks, on one pair."""

    def __init__(self, model, pair, splitting):
        self.plain = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=model.module.dtype)
        self.plain.to(model.device)
        self.decoder = self.plain.get_decoder()
        processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
        labels = [pair[member]["correct_symbol"] for member in ("recipient", "donor")]
        self.answers = [processor.tokenizer.encode(f" {label}")[-1] for label in labels]
        image, features, embeddings = Image.open(pair["recipient"]["image"]), None, []
        for member in ("recipient", "donor"):
            content = [{"type": "image"}, {"type": "text", "text": pair[member]["prompt"]}]
            text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
            inputs = processor(text=text + PREFILL, images=[image], do_image_splitting=splitting, return_tensors="pt")
            inputs = inputs.to(model.device)
            if features is None:
                features = self.plain.get_image_features(inputs.pixel_values, inputs.pixel_attention_mask).pooler_output
            embeddings.append(self.plain.get_input_embeddings()(inputs.input_ids))
            embeddings[-1][inputs.input_ids == self.plain.config.image_token_id] = torch.cat(list(features)).flatten(
                0, -2
            )
        self.recipient, self.donor = embeddings

    def hook(self, cell, edit):
        if cell["site"] in ("stage", "head"):
            module = [*self.decoder.layers, self.decoder.norm][cell["layer"]]
            module = module.self_attn.o_proj if cell["site"] == "head" else module
            return module.register_forward_pre_hook(lambda _, given: edit(given[0]))
        layer = self.decoder.layers[cell["layer"]]
        if cell["site"] == "mlp":
            return layer.mlp.register_forward_hook(lambda _, __, output: edit(output))
        return layer.self_attn.register_forward_hook(lambda _, __, output: edit(output[0]))

    def run(self, embeddings, hooks):
        h = self.decoder(inputs_embeds=embeddings, use_cache=False).last_hidden_state[:, -1]
        for hook in hooks:
            hook.remove()
        logits = self.plain.lm_head(h)[:, self.answers].float()
        return (logits[:, 1] - logits[:, 0]).tolist()

    def donated(self, cells):
        found = {}
        hooks = [self.hook(cell, lambda h, n=n: found.__setitem__(n, h[0].clone())) for n, cell in enumerate(cells)]
        self.run(self.donor, hooks)
        return [found[n] for n in range(len(cells))]

    def patched(self, cells, donated):
        def patch(row, cell, values):
            position = -1 if cell["where"] == "last" else int(cell["where"])
            width = self.decoder.config.head_dim
            columns = slice(None) if cell["head"] is None else slice(cell["head"] * width, (cell["head"] + 1) * width)

            def edit(h):
                h[row, position, columns] = values[position, columns]

            return self.hook(cell, edit)

        hooks = list(map(patch, range(len(cells)), cells, donated))
        return self.run(self.recipient.repeat(len(cells), 1, 1), hooks)


@torch.inference_mode()
def patching(splits=(False, True)):
    for splitting in splits:
        model = actcache.load_model(SMOLVLM, processor={"do_image_splitting": splitting})
        with tempfile.TemporaryDirectory() as folder:
            pairs = position_pairs(folder)
            loop = Loop(model, pairs[0], splitting)
            for name, options in JOBS.items():
                for checks in ("checked shapes", "checked branches"):
                    model.learnt.pop(checks, None)
                with clock(model.module) as ours:
                    cells = actcache.patching.sweep(model, pairs, prefill=PREFILL, **options).cells
                own = cells.filter(pc.field("pair") == 0).to_pylist()
                sample = random.Random(0).sample(own, PEER_BATCH * PEER_BATCHES[splitting])
                donated, values, times = loop.donated(sample), [], []
                for start in range(0, len(sample), PEER_BATCH):
                    with clock(loop.plain) as seconds:
                        values += loop.patched(sample[start : start + PEER_BATCH], donated[start : start + PEER_BATCH])
                    times += seconds
                job = f"{name}, {PAIRS} pairs of {loop.recipient.shape[1]:,} tokens, {len(cells):,} cells"
                compare(job, ours[0], "a pass for each cell", min(times) / PEER_BATCH * len(cells))
                gap = max(abs(value - cell["value"]) for value, cell in zip(values, sample, strict=True))
                print(f"  the sampled cells differ by at most {gap:.1e} logits, in {model.checkpoint.dtype}")
