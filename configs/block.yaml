# Block verification: judges a sampled draft as a whole, and accepts at least as much as rejection.
# Answers follow plain decoding's distribution, but a given seed gives another text.
speculate_method: draft_model
draft_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
speculate_draft_policy: fixed
speculate_max_draft_token_num: 4
speculate_verify_strategy: block
