# The shape of Llama 2 7B, with LLaVA-1.5's vocabulary.
family: llama
width: 4096
layers: 32
heads: 32
mlp_width: 11008
vocab_size: 32064
max_positions: 4096
