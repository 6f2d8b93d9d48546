# A GPT-2 small enough to train from scratch on a laptop.
family: gpt2
width: 128
layers: 4
heads: 4
mlp_width: 512
max_positions: 2048
