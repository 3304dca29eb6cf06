"""Architectures that our decoder lacks, run by PaddleNLP's own code."""
