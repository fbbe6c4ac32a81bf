"""Calls into the compiled library: planning them, launching them, and their memory."""
