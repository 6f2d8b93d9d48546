# A Llama small enough to train from scratch on a laptop.
family: llama
width: 128
layers: 4
heads: 4
kv_heads: 2
mlp_width: 320
