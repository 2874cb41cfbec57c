"""What the fits of every kind of lens share. With one seed, they hold the same groups out."""

SEED = 20261027
