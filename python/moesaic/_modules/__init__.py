"""The layers as torch modules, which own the packed weights."""
