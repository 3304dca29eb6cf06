"""The decoder, and how a checkpoint becomes its weights."""
