"""The tuned lens and the logit lens: the loss, two recipes, and evaluation."""
