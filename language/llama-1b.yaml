# The shape of Llama 3.2 1B.
family: llama
width: 2048
layers: 16
heads: 32
kv_heads: 8
mlp_width: 8192
vocab_size: 128256
tied: true
max_positions: 131072
rope_theta: 500000
rope_scaling: {factor: 32, low_freq_factor: 1, high_freq_factor: 4, original_max_positions: 8192}
