"""Generating and caching, beside transformers' `generate`, which writes nothing. The replies are compared too."""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from PIL import Image

import actcache
from benchmarks.extraction import CACHES, PEER_BATCH, peer_of
from benchmarks.harness import SMOLLM, SMOLVLM, compare, passages, race

TOKENS = 32


def extract(model, records, found):
    """With the self-checks to do again, as in a first run. The replies go into the list `found`."""
    for checks in ("checked shapes", "checked replies"):
        model.learnt.pop(checks, None)
    cache = actcache.extract(model, records, tempfile.mkdtemp(dir=CACHES.name), generate=TOKENS)
    found[:] = cache.examples["reply"].to_pylist()


def report_agreement(ours, theirs):
    print(f"  {sum(a == b for a, b in zip(ours, theirs, strict=True))} of {len(ours)} replies are the same")


def replies_to_variants(scenes=2):
    model = actcache.load_model(SMOLVLM, processor={"do_image_splitting": False})
    plain = peer_of(model, transformers.AutoModelForImageTextToText)
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    ours, theirs = [], []

    @torch.inference_mode()
    def one_at_a_time(records):
        for record in records:
            content = [{"type": "image"}, {"type": "text", "text": record["prompt"]}]
            text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
            inputs = processor(
                text=text, images=[Image.open(record["image"])], do_image_splitting=False, return_tensors="pt"
            )
            options = {"output_hidden_states": True, "return_dict_in_generate": True}
            output = plain.generate(**inputs.to(model.device), max_new_tokens=TOKENS, do_sample=False, **options)
            theirs.append(processor.decode(output.sequences[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))

    with tempfile.TemporaryDirectory() as folder:
        lines = actcache.data.make_shapes(folder, scenes, seed=7).read_text().splitlines()
        records = [record | {"image": str(Path(folder, record["image"]))} for record in map(json.loads, lines)]
        seconds = race(1, lambda: extract(model, records, ours), lambda: one_at_a_time(records))
    compare(f"{scenes} images x 12 variants", seconds[0], "generate, one at a time, with hidden states", seconds[1])
    report_agreement(ours, theirs)


def replies_to_unrelated(count=64):
    model = actcache.load_model(SMOLLM)
    plain = peer_of(model, transformers.AutoModelForCausalLM)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM, padding_side="left")
    texts = passages(count, lambda rng: rng.randint(10, 50))
    by_length = sorted(texts, key=lambda text: len(tokenizer(text)["input_ids"]))
    ours, theirs = [], {}

    @torch.inference_mode()
    def batched(size):
        for start in range(0, count, size):
            some = by_length[start : start + size]
            inputs = tokenizer(some, padding=True, return_tensors="pt").to(model.device)
            ids = plain.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[:, inputs.input_ids.shape[1] :]
            theirs.update(zip(some, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True))

    sizes = PEER_BATCH, count
    seconds, *peers = race(1, lambda: extract(model, texts, ours), *(lambda size=size: batched(size) for size in sizes))
    for size, peer in zip(sizes, peers, strict=True):
        compare(f"{count} unrelated texts", seconds, f"generate, in length-sorted batches of {size}", peer)
    report_agreement(ours, [theirs[text] for text in texts])


def replies():
    replies_to_variants()
    replies_to_unrelated()
