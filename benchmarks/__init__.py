"""Times a training step in jitgrad and in its peers, side by side: `python -m benchmarks --help`."""
