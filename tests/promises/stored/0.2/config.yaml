model_name_or_path: model
chat_template: none
max_length: 12
temperature: 0.5
seed: 7
stop: ["\n\n", "END"]
logit_bias: {65: -1.5}
kv_cache_memory: 16MiB
num_threads: 1
