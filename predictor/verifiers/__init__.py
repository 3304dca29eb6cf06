"""Verify strategies, one to a file."""
