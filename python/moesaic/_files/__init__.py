"""The small files that moesaic reads and writes: settings, results and tunings."""
