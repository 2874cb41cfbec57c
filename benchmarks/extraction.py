"""Extraction beside transformers loops, on real weights. actcache's times include all of its writing."""

import json
import random
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import transformers
from PIL import Image

import actcache
from benchmarks.harness import SMOLLM, SMOLVLM, compare, passages, race

PEER_BATCH = 16
CACHES = tempfile.TemporaryDirectory()  # Removed at exit, since deleting a cache is no part of making one.


def extract(model, records):
    """Into a new cache, and with the self-check to do again, as in a first run."""
    model.learnt.pop("checked shapes", None)
    actcache.extract(model, records, tempfile.mkdtemp(dir=CACHES.name))


def peer_of(model, auto):
    """A second copy, which nnsight has not touched."""
    return auto.from_pretrained(model.checkpoint.name, dtype=model.module.dtype).to(model.device)


def variants(scenes=20):
    model = actcache.load_model(SMOLVLM, processor={"do_image_splitting": False})
    plain = peer_of(model, transformers.AutoModelForImageTextToText).model
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)

    @torch.inference_mode()
    def one_at_a_time(records):
        for record in records:
            content = [{"type": "image"}, {"type": "text", "text": record["prompt"]}]
            text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
            image = Image.open(record["image"])
            inputs = processor(text=text, images=[image], do_image_splitting=False, return_tensors="pt")
            states = plain(**inputs.to(model.device), output_hidden_states=True, use_cache=False).hidden_states
            torch.stack(states).cpu()

    with tempfile.TemporaryDirectory() as folder:
        lines = actcache.data.make_shapes(folder, scenes, seed=7).read_text().splitlines()
        records = [record | {"image": str(Path(folder, record["image"]))} for record in map(json.loads, lines)]
        random.Random(0).shuffle(records)
        one_at_a_time(records[:1])
        ours, theirs = race(1, lambda: extract(model, records), lambda: one_at_a_time(records))
    compare(f"{scenes} images x 12 variants, shuffled", ours, "one prompt at a time, writing nothing", theirs)


def text_models():
    model = actcache.load_model(SMOLLM)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM, padding_side="right")
    return model, peer_of(model, transformers.AutoModelForCausalLM).model, tokenizer


def batches(texts, tokenizer, device):
    for start in range(0, len(texts), PEER_BATCH):
        yield tokenizer(texts[start : start + PEER_BATCH], padding=True, return_tensors="pt").to(device)


def unrelated():
    """Prompts of one length, tokenised beforehand, leave the bare pass nothing to waste."""
    model, plain, tokenizer = text_models()
    texts = [tokenizer.decode(ids[:128]) for ids in tokenizer(passages(128, lambda _: 200))["input_ids"]]
    ready = list(batches(texts, tokenizer, model.device))

    @torch.inference_mode()
    def bare():
        for inputs in ready:
            plain(**inputs, use_cache=False)

    def write():
        folder, size = (
            tempfile.mkdtemp(dir=CACHES.name),
            128 * 128 * model.checkpoint.width * model.module.dtype.itemsize,
        )
        content = bytes(size)
        for stage in range(len(model.stages)):
            Path(folder, str(stage)).write_bytes(content)

    ours, limit, writing = race(3, lambda: extract(model, texts), bare, write)
    compare("128 unrelated prompts of 128 tokens", ours, "the bare forward pass", limit)
    print(f"  writing as many bytes, and nothing else: {writing:.2f} s")


def mixed():
    model, plain, tokenizer = text_models()
    texts = passages(160, lambda rng: min(600, 4 + round(rng.lognormvariate(3.5, 0.8))))

    @torch.inference_mode()
    def loop():
        folder = tempfile.mkdtemp(dir=CACHES.name)
        for number, inputs in enumerate(batches(texts, tokenizer, model.device)):
            states = plain(**inputs, output_hidden_states=True, use_cache=False).hidden_states
            kept = {str(stage): h[inputs["attention_mask"].bool()].cpu() for stage, h in enumerate(states)}
            safetensors.torch.save_file(kept, Path(folder, f"{number}.safetensors"))

    by_length = sorted(texts, key=lambda text: len(tokenizer(text)["input_ids"]))
    ready = list(batches(by_length, tokenizer, model.device))

    @torch.inference_mode()
    def bare():
        for inputs in ready:
            plain(**inputs, use_cache=False)

    ours, limit = race(3, lambda: extract(model, texts), bare)
    compare("160 texts of log-normal length", ours, f"the bare pass in length-sorted batches of {PEER_BATCH}", limit)
    compare("  the same", ours, f"batches of {PEER_BATCH} in file order", *race(1, loop))
