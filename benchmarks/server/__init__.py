"""Measurements of `predictor serve`."""
