"""A draft model: its loading and its use in a step."""
