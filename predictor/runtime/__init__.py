"""Running a model over a batch, and sampling from its logits."""
