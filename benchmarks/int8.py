"""What int8 does to states and to what is fitted on them: python -m benchmarks.int8 VARIANTS TEXTS DIR

VARIANTS is an exact cache of multiple-choice variants, and TEXTS one of running text. Each thing is fitted on the exact
cache and on its int8 copy, and both fits are scored on the exact one.
"""

import sys
from pathlib import Path

from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import actcache
from actcache.lenses import evaluate, fit_template, fit_tuned

STAGES = [15, 25]


def with_copy(location, folder):
    exact = actcache.open(location)
    small = actcache.copy(exact, folder, stages=STAGES, store="int8")
    for stage in STAGES:
        ours, theirs = (cache.take(slice(0, None, 7)).states(stage).float() for cache in (small, exact))
        errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1)
        print(f"{location}, stage {stage}: mean error {errors.mean():.2%}, worst {errors.max():.2%}")
    return exact, small


def probe_accuracy(fitted_on, scored_on, stage):
    """Of the answer's position, from the last token, with whole scenes held out."""
    training, test = (cache.select(last=True) for cache in (fitted_on, scored_on))
    answers = test.choices["correct_index"].to_numpy()
    inputs, exact = (view.states(stage).float().numpy() for view in (training, test))
    right = 0
    for seen, unseen in GroupKFold(4).split(inputs, groups=test.examples["group"].to_pylist()):
        probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=1000)).fit(
            inputs[seen], answers[seen]
        )
        right += (probe.predict(exact[unseen]) == answers[unseen]).sum()
    return right / len(answers)


def main(variants, texts, folder):
    caches = with_copy(variants, Path(folder, "variants"))
    for cache in caches:
        rows = evaluate(fit_tuned(cache, stages=STAGES), caches[0].select(trainable=True), stages=STAGES).stages
        print(cache.header.store, "tuned KL", [round(row["kl"], 4) for row in rows])
        print(cache.header.store, "probe", [round(float(probe_accuracy(cache, caches[0], s)), 4) for s in STAGES])
    caches = with_copy(texts, Path(folder, "texts"))
    for cache in caches:
        rows = evaluate(fit_template(cache, stages=STAGES), caches[0], stages=STAGES).stages
        print(cache.header.store, "template top-10", [round(row["top10"], 4) for row in rows])


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
