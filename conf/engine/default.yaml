# A size that is null follows the device and its free memory.
device: auto
threads: null
max_sequences: null
max_step_tokens: null
kv_cache_gb: null
prefix_cache: true
reserve_from: null
overlap: null
split_from: 384
