"""PaddleNLP's name for drafting with the head that draft_model_name_or_path names."""

from predictor.drafters.draft_head import ENTRY

__all__ = ["ENTRY"]
