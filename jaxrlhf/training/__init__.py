"""The host's side of a run: settings, the run folder, the loop, progress."""
