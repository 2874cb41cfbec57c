"""Tiny checkpoints that differ from a family's in one way."""

import json
import shutil
from itertools import pairwise

import safetensors.torch
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

QUESTION = {
    "prompt": "A cat?\nA. no\nB. yes",
    "labels": ["A", "B"],
    "option_contents": ["no", "yes"],
    "correct_index": 1,
}


def altered(source, folder, change=None, **config):
    """`change` edits the dictionary of weights. The keywords go into the config."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    if change:
        change(weights)
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", **config)
    return folder


def saved_in(dtype, source, folder, /, **config):
    return altered(
        source, folder, lambda weights: weights.update({k: v.to(dtype) for k, v in weights.items()}), **config
    )


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def reciting(llama, folder, text):
    """After the last character of its template it says `text`, a character at a time, and then "A" or "B"."""
    tokenizer = hf.AutoTokenizer.from_pretrained(llama)

    def change(weights):
        for name in weights:
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                weights[name] *= 0.01
        weights["model.norm.weight"].fill_(1)
        embeddings, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"].zero_()
        for before, after in [*pairwise(":" + text), (text[-1], "A"), (text[-1], "B")]:
            first, second = (tokenizer.encode(each, add_special_tokens=False)[0] for each in (before, after))
            head[second] += 5 * embeddings[first] / embeddings[first].norm()

    return altered(llama, folder, change)


def with_sentencepiece(llama, folder, kind):
    """A vocabulary with `▁blue`, `blue` and byte fallback, of the "metaspace" or the older "prepend" kind."""
    shutil.copytree(llama, folder)
    merges = [("b", "l"), ("u", "e"), ("bl", "ue"), ("▁", "blue"), ("e", "d"), ("r", "ed"), ("▁", "red")]
    pieces = ["<pad>", "<eos>", "<bos>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyz1"]
    vocabulary = {piece: number for number, piece in enumerate([*pieces, *map("".join, merges)])}
    backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    if kind == "metaspace":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)
    backend.decoder = decoders.Sequence(list(steps))
    (folder / "chat_template.jinja").unlink()
    hf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", bos_token="<bos>").save_pretrained(folder)
    return folder


def swap_layers(weights):
    for name in [name for name in weights if ".layers.1." in name]:
        other = name.replace(".layers.1.", ".layers.2.")
        weights[name], weights[other] = weights[other], weights[name]


def shuffle_columns(weights, step=1):
    name = "model.layers.1.self_attn.o_proj.weight"
    weights[name] = torch.roll(weights[name], step, dims=1)
