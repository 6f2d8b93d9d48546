"""Finetune vision-language models and pretrain language models, with the same training on any layout."""
