# Verifies every draft up to a set length, whether or not that pays.
speculate_method: draft_model
draft_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
speculate_draft_policy: fixed
speculate_max_draft_token_num: 4
