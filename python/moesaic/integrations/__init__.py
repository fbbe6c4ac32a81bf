"""moesaic inside the programs that serve models."""
