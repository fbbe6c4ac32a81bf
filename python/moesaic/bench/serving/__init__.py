"""A whole model's speed in an engine, with our plugin and without."""
