"""Times training steps and derivatives in jitgrad and in its peers, side by side: `python -m benchmarks --help`."""
