# A Mamba-1 small enough to train from scratch on a laptop.
family: mamba
width: 128
layers: 4
