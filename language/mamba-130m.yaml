# The shape of state-spaces/mamba-130m.
family: mamba
width: 768
layers: 24
vocab_size: 50280
