# A head writes the drafts: a published one (EAGLE-3, DFlash, DSpark), or your own, made with:
#   predictor train-head --data_file prompts.jsonl --output_dir head
speculate_method: draft_head
draft_model_name_or_path: head
speculate_draft_policy: cost
