"""Data files: their records, and the prompts and settings that those hold."""
