"""Experts in host memory, beside a GPU that runs the rest of the model."""
