"""The training loop, and the optimizer, schedule and engines that it drives."""
