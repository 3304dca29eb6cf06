"""Runs predictor and its peers in turn on the same tokens. See README.md in this folder."""
