"""What the logit, tuned and template lenses read at the end of one prompt, with nothing on disk but the lenses.

python examples/three_lenses.py TUNED_LENS TEMPLATE_LENS [MODEL] [PROMPT]
"""

import sys

import actcache


def main(
    tuned,
    template,
    name="HuggingFaceTB/SmolLM2-135M-Instruct",
    prompt="A program that turns source code into machine code is called a",
):
    cache = actcache.load_model(name).capture(prompt, positions="last")
    lenses = [actcache.lenses.logit_lens(cache), actcache.lenses.load(tuned), actcache.lenses.load(template)]
    print(f"{prompt} ...")
    for stage in sorted(set.intersection(*(set(lens.stages_in(cache)) for lens in lenses))):
        for lens in lenses:
            print(f"stage {stage:2}  {lens.name:14} {lens.top(cache.states(stage)[0], stage, k=5).tokens}")


if __name__ == "__main__":
    main(*sys.argv[1:])
