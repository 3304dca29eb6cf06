# Verifies the first guess, and each next one while the drafter's best logit leads its second by the margin.
speculate_method: draft_model
draft_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
speculate_draft_policy: margin
speculate_margin: 1.5
