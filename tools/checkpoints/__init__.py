"""Tiny checkpoints from the real quantizers, with reference log-probabilities."""
