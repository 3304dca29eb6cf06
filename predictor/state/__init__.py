"""Requests, drafts, the flat batch and the paged KV cache."""
