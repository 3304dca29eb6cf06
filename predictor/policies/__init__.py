"""Draft policies, one to a file."""
