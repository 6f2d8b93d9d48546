# The shape of google/siglip-base-patch16-224.
family: siglip
image_size: 224
patch_size: 16
width: 768
layers: 12
heads: 12
mlp_width: 3072
