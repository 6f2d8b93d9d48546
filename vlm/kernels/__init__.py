"""Each kernel is a plain PyTorch reference and a fast path behind one call."""
