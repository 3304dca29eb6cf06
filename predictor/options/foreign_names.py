"""What transformers, vLLM, llama.cpp, Ollama and OpenAI's clients call our options."""

_THEIRS = {
    "max_length": "max_tokens max_new_tokens max_completion_tokens max_output_tokens n_predict num_predict",
    "min_length": "min_tokens min_new_tokens",
    "src_length": "truncate_prompt_tokens max_input_length max_input_tokens",
    "total_max_length": "max_model_len ctx_size n_ctx num_ctx context_length max_seq_len max_total_tokens",
    "stop": "stop_strings stop_sequences reverse_prompt",
    "stop_token_ids": "eos_token_id",
    "decode_strategy": "do_sample greedy num_beams",
    "temperature": "temp",
    "repetition_penalty": "repeat_penalty",
    "penalty_window": "repeat_last_n",
    "logit_bias": "sequence_bias suppress_tokens",
    "cache_prompt": "enable_prefix_caching",
    "model_name_or_path": "model model_path model_id hf_repo pretrained_model_name_or_path",
    "revision": "model_revision",
    "dtype": "torch_dtype",
    "device": "device_map n_gpu_layers gpu_layers ngl",
    "quant_type": "quantization quantize load_in_8bit load_in_4bit",
    "lora_path": "lora lora_modules adapter adapter_path",
    "chat_template": "chat_template_file",
    "speculate_method": "speculative_method spec_type",
    "draft_model_name_or_path": "model_draft draft_model speculative_model assistant_model hf_repo_draft",
    "speculate_max_draft_token_num": (
        "num_speculative_tokens num_assistant_tokens num_draft_tokens prompt_lookup_num_tokens "
        "draft draft_max draft_n"
    ),
    "speculate_min_draft_token_num": "draft_min draft_n_min",
    "speculate_min_confidence": "draft_p_min assistant_confidence_threshold",
    "speculate_max_ngram_size": "prompt_lookup_max ngram_prompt_lookup_max max_matching_ngram_size",
    "reference": "prediction",
    "batch_size": "max_num_seqs parallel n_parallel",
    "prefill_chunk_size": "max_num_batched_tokens ubatch_size n_ubatch n_batch",
    "kv_cache_memory": "gpu_memory_utilization kv_cache_memory_bytes",
    "cachekv_int8_type": "kv_cache_dtype cache_type_k cache_type_v kv_bits",
    "num_threads": "threads n_threads num_thread",
    "data_file": "input_file",
    "output_details": "logprobs n_probs output_scores",
    "ray_workers": "data_parallel_size",
}
OUR_NAMES = {theirs: ours for ours, names in _THEIRS.items() for theirs in names.split()}

# llama.cpp's. They count with their one dash only: `n` is also OpenAI's number of choices.
SHORT_FLAGS = {
    "-m": "model_name_or_path",
    "-hf": "model_name_or_path",
    "-md": "draft_model_name_or_path",
    "-hfd": "draft_model_name_or_path",
    "-p": "prompt",
    "-n": "max_length",
    "-c": "total_max_length",
    "-t": "num_threads",
    "-s": "seed",
    "-r": "stop",
    "-np": "batch_size",
}
