# The shape of openai/clip-vit-large-patch14-336.
family: clip
image_size: 336
patch_size: 14
width: 1024
layers: 24
heads: 16
mlp_width: 4096
activation: quick_gelu
norm_eps: 1.0e-5
mean: [0.48145466, 0.4578275, 0.40821073]
std: [0.26862954, 0.26130258, 0.27577711]
