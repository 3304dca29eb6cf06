"""From a checkpoint to a model that runs: its family, its weights in their formats, and any adapter."""
