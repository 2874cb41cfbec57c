"""Train probes from a cache: scikit-learn's on whole stages, and a torch one through a DataLoader.

Both ask whether the last token holds the position of the right answer. CACHE is the demo's, or any of variants.

python examples/probe.py CACHE
"""

import sys

import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.utils.data import DataLoader

import actcache


def main(location="runs/demo/cache"):
    cache = actcache.open(location).select(last=True)
    answers, groups = cache.choices["correct_index"].to_pylist(), cache.examples["group"].to_pylist()
    probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=1000))
    for stage in cache.stages[:: max(1, len(cache.stages) // 6)]:
        # Whole scenes are held out, since their variants are nearly the same example.
        scores = cross_val_score(probe, cache.states(stage).float(), answers, groups=groups, cv=GroupKFold(4))
        print(f"stage {stage:2}: {scores.mean():.0%} on held-out scenes")

    # A cache too large for memory streams in shuffled batches. `rows` index the view's own tables.
    training, test = (cache.select(group=cache.groups[start::2]) for start in (0, 1))
    labels, stage = torch.tensor(training.choices["correct_index"].to_pylist()), cache.final_stage
    torch.manual_seed(0)
    layer = torch.nn.Linear(cache.header.model.width, max(answers) + 1)
    optimiser = torch.optim.Adam(layer.parameters(), 0.01)
    for epoch in range(30):
        for rows, states in DataLoader(training.batches(stage, size=64, seed=epoch), batch_size=None):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(layer(cache.readout.standardise(states)), labels[rows]).backward()
            optimiser.step()
    guesses = layer(cache.readout.standardise(test.states(stage))).argmax(1)
    right = guesses == torch.tensor(test.choices["correct_index"].to_pylist())
    print(f"torch, stage {stage}: {right.float().mean():.0%} on held-out scenes")


if __name__ == "__main__":
    main(*sys.argv[1:])
