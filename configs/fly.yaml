# FLy: a mismatch stands where the model was unsure, if the tokens after it all match. Lossy.
speculate_method: draft_model
draft_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
speculate_draft_policy: fixed
speculate_max_draft_token_num: 15
speculate_verify_strategy: fly
speculate_verify_options: {entropy_thre: 0.3, win_len: 6}
