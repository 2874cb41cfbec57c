"""Caches of made-up states, for sizes that no model here can produce."""

from dataclasses import replace

import numpy as np
import torch
from tokenizers import Tokenizer, models

import actcache
from actcache.runtime.folders import Folder
from actcache.runtime.hashes import digest
from actcache.runtime.identity import ModelIdentity
from actcache.runtime.text.roles import ROLES
from actcache.store.header import Header
from actcache.store.manifest import Manifest
from actcache.store.output import begin
from actcache.store.readout import Readout, Reference
from actcache.store.tensors import to_stored
from actcache.store.writer import StoredExample, Writer, write_part

BLOCK = 2048


def random_readout(size, width, softcap=0.0):
    weight = (3 * torch.randn(size, width) / width**0.5).bfloat16()
    readout = Readout(weight, torch.zeros(size), torch.ones(width), torch.zeros(width), False, 1e-6, softcap, None)
    h = torch.randn(2, width)
    first_tokens = replace(readout, weight=weight[:8], bias=readout.bias[:8])
    return replace(readout, reference=Reference(h, torch.arange(8), first_tokens(h)))


def write_cache(
    location,
    readout,
    layers,
    tokens,
    states,
    example_tokens=64,
    columns=lambda number: "{}",
    settings=(),
    part_tokens=None,
):
    """`states(count)` gives a [count, d] tensor for each stage from 0; `columns(number)`, an example's JSON."""
    folder, tokenizer = Folder.at(location), Tokenizer(models.WordLevel({"?": 0}, "?")).to_str()
    model, stages = ModelIdentity("synthetic", None, "0", layers, len(readout.gain)), list(range(len(states(1))))
    header = Header(model, stages, "bfloat16", dict(settings), readout.digest, digest(tokenizer.encode()), {})
    names, at = [str(number) for number in range(tokens // example_tokens)], np.arange(example_tokens)
    begin(folder, header, Manifest.of((name, name, None) for name in names), readout, tokenizer)
    table = {"position": at, "token_id": 0 * at, "role": 0 * at + ROLES.index("user"), "last": at == at[-1]}
    table |= {"causal": at >= 0, "next_token_id": 0 * at - 1, "trainable": at >= 0, "generated": at < 0}
    table |= {"image": 0 * at - 1, "box": np.full((len(at), 4), np.nan)}
    step = (part_tokens or BLOCK) // example_tokens
    with Writer(folder, header) as writer:
        for start in range(0, len(names), step):
            some = names[start : start + step]
            block = to_stored(torch.stack(states(len(some) * example_tokens)).bfloat16())
            rows = [
                {"example_id": n, "digest": n, "group": n, "subjects": [n], "columns": columns(int(n))} for n in some
            ]
            firsts = range(0, block.shape[1], example_tokens)
            examples = [
                StoredExample(row, table | {"prefix": start * example_tokens + first + at}, block, first + at, {})
                for row, first in zip(rows, firsts, strict=True)
            ]
            if part_tokens:
                write_part(folder, header, examples, compress=False)()
            else:
                writer.add(examples)
    return actcache.open(location)
