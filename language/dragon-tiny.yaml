# A Dragon small enough to train from scratch on a laptop. It has a block for each letter of the pattern.
family: dragon
pattern: gggT
width: 128
heads: 4
mlp_width: 512
