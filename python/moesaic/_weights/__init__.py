"""Weights before they are packed: quantised matrices, and experts made of them."""
