"""Steer toward a word and swap one word for another, along template directions, beside random directions.

python examples/steer_and_swap.py TEMPLATE_LENS [MODEL] [PROMPT] [SOURCE] [TARGET]
"""

import sys

import torch

import actcache

CONTROLS = 8


def main(
    location,
    name="HuggingFaceTB/SmolLM2-135M-Instruct",
    prompt="The animal that barks is called a",
    source="dog",
    target="cat",
):
    model, lens = actcache.load_model(name), actcache.lenses.load(location)
    band = [stage for stage in lens.stages if 0.38 <= stage / model.identity.layers <= 0.92]
    words = model.capture(prompt).tokenizer
    old, new = (words.encode(f" {word}", add_special_tokens=False).ids[0] for word in (source, target))
    clean = {}
    with model.trace(prompt):
        for stage in band:
            clean[stage] = model.stages[stage].float()
    # The first position's states are huge, and belong to no word.
    where = model.positions("user") & (torch.arange(len(model.batch.tokens[0]), device=model.device) > 0)

    def steer(h, stage, _, toward):
        return actcache.steer(h, toward, 0.1 * clean[stage][0, -1].norm(), where)

    def swap(h, stage, away, toward):
        return actcache.swap(h, away, toward, where=where, clean=clean[stage])

    def margin(edit, direction):
        found = []
        with model.trace(prompt):
            for stage in band if edit else ():
                model.stages[stage] = edit(
                    model.stages[stage], stage, direction(source, stage), direction(target, stage)
                )
            found.append(model.logits[0, -1].float())
        return (found[0][new] - found[0][old]).item()

    def random_direction(*_):
        return torch.nn.functional.normalize(torch.randn(model.identity.width), dim=0)

    torch.manual_seed(0)
    print(f"{prompt!r}: logit({target}) - logit({source}) is {margin(None, None):+.1f}; editing stages {band}")
    for edit in (steer, swap):
        controls = [margin(edit, random_direction) for _ in range(CONTROLS)]
        print(
            f"{edit.__name__}: {margin(edit, lens.direction):+.1f}; random {min(controls):+.1f} to {max(controls):+.1f}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
