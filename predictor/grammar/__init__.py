"""Constrained output, on llguidance, which is loaded with the first grammar."""
