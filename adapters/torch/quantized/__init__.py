"""Quantised models of transformers: their experts, and their checkpoints.

This is no public interface. But a pickle of such a model names the classes in `experts` and `quantizer`, so those stay.
"""
