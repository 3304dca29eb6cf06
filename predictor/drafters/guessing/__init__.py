"""Guesses from text that has been seen, and from the target's earlier rows."""
