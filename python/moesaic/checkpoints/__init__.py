"""Expert layers from checkpoints in the Hugging Face layout."""

from moesaic.checkpoints.loading import load_moe

__all__ = ["load_moe"]
