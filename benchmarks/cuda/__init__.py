"""The GPU proof; prove.py runs it."""
