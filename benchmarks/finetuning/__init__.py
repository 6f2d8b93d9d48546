"""The `vlm` command beside a peer, from the same folder of transformers and the same JPEG files."""
