"""What is fixed when a layer is built, and the checks of Python's own arguments."""
