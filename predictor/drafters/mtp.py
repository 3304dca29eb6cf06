"""PaddleNLP's and FastDeploy's name for drafting with a model's own MTP layer, or with one that is given."""

from predictor.drafters.draft_head import ENTRY

__all__ = ["ENTRY"]
