"""Other libraries' calls, served by our layers."""
