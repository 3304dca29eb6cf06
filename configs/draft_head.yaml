# A head that you trained for the model writes the drafts. Make it with:
#   predictor train-head --data_file prompts.jsonl --output_dir head
speculate_method: draft_head
draft_model_name_or_path: head
speculate_draft_policy: cost
