"""Ranks, the device mesh, collectives and sharded parameters."""
