# A SigLIP-style tower small enough to train from scratch on a laptop.
family: siglip
image_size: 32
patch_size: 8
width: 64
layers: 2
heads: 4
mlp_width: 128
