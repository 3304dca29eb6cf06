"""Tokenizers, chat templates and references."""
