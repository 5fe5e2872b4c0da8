"""jaxrlhf and its peers, timed side by side: `python -m benchmarks.compare --help`."""
