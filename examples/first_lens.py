"""Fit a tuned lens for a language model, and watch a prediction form, stage by stage.

python examples/first_lens.py [MODEL] [FOLDER]
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import actcache

PROMPT = "A function returns a value to its"


def main(name: str = "openai-community/gpt2", folder: str = "runs/first-lens") -> None:
    model = actcache.load_model(name)
    # The opening of each topic in Python's language reference: a small corpus that everyone has.
    corpus = actcache.extract(model, [text[:600] for text in topics.values()], Path(folder, "corpus"))
    lens, logit_lens = actcache.lenses.fit_tuned(corpus), actcache.lenses.logit_lens(corpus)

    prompt = actcache.extract(model, [PROMPT], Path(folder, "prompt"), positions="last")
    print(f"{PROMPT} ...\n{'stage':>5}  {'logit lens':<20}tuned lens")
    for stage in prompt.stages:
        (h,) = prompt.states(stage)
        plain, tuned = (reader.top(h, stage, k=1).tokens[0] for reader in (logit_lens, lens))
        print(f"{stage:>5}  {plain!r:<20}{tuned!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
