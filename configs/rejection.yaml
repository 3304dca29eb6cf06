# Speculative sampling: a draft token stands with probability min(1, p/q).
# Answers follow plain decoding's distribution, but a given seed gives another text.
decode_strategy: sampling
speculate_method: draft_model
draft_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
speculate_draft_policy: fixed
speculate_max_draft_token_num: 4
speculate_verify_strategy: rejection
