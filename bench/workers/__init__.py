"""The one protocol by which the benchmark calls code in another process."""
