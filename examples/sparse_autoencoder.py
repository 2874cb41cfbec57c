"""Train a small sparse autoencoder on one stage of a cache, with SAELens's own trainer.

SAELens holds transformers below the version that extraction needs. Reading a cache needs neither, so run this in
SAELens's environment, after `pip install --no-deps` of actcache and `pip install lazy-loader numcodecs fsspec`.

python examples/sparse_autoencoder.py CACHE [STAGE] [STEPS]
"""

import sys

import torch
from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.config import SAETrainerConfig
from sae_lens.training.sae_trainer import SAETrainer

import actcache

BATCH = 1024
ACTIVE_LATENTS = 32


def main(location, stage=20, steps=400):
    stage, steps = int(stage), int(steps)
    cache = actcache.open(location).exclude(position=0)  # A first token's state is far larger than the rest.
    held_out = cache.groups[::10]
    training, test = cache.exclude(group=held_out), cache.select(group=held_out)
    width = cache.info()["width"]

    sae = TopKTrainingSAE(TopKTrainingSAEConfig(d_in=width, d_sae=4 * width, k=ACTIVE_LATENTS))
    stream = training.stream(stage, size=BATCH)
    sae.b_dec.data = next(stream).mean(0)
    config = SAETrainerConfig(
        total_training_samples=steps * BATCH, train_batch_size_samples=BATCH, lr=2e-3, lr_end=2e-3
    )
    states = next(test.stream(stage, size=8 * BATCH))

    @torch.no_grad()
    def explained():
        return 1 - (sae(states) - states).square().sum() / (states - states.mean(0)).square().sum()

    before = explained()
    SAETrainer(config, sae, data_provider=stream).fit()
    print(f"variance explained on held-out groups: {before:.0%} before training, {explained():.0%} after")


if __name__ == "__main__":
    main(*sys.argv[1:])
