# A smaller model with the target's tokenizer writes the drafts. It suits a target several times its size.
speculate_method: draft_model
draft_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
draft_model_quant_type: weight_only_int8
speculate_draft_policy: cost
