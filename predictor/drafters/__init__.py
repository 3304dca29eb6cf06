"""Drafters, one to a file."""
