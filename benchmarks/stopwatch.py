"""The measurements that every library's runner makes in the same way. It needs only the standard library."""

import itertools
import json
import os
import statistics
import sys
import time
from pathlib import Path

LEARNING_RATE = 1e-8
"""So low that responses which end by chance keep their mean length."""


class Stopwatch:
    """Reads the job that `compare` wrote, and writes the result beside it."""

    def __init__(self):
        self.path = Path(sys.argv[1])
        self.job = json.loads(self.path.read_text())
        self.ends = []
        self.scored = []
        self.tokens = []
        self.peak_bytes = 0

    def step_ended(self, device_peak_bytes=None):
        self.ends.append(time.time())
        self.peak_bytes = device_peak_bytes or _peak_resident_bytes()

    def reward(self, completions, **_):
        self.scored.append(time.time())
        return [len(text) / 100 for text in completions]

    def counting_reward(self, completions, completion_ids, **_):
        self.tokens.append(sum(map(len, completion_ids)))
        return self.reward(completions)

    def finish(self, **more):
        assert len(self.ends) == self.job["steps"], f"{len(self.ends)} steps ran"
        steps = [end - start for start, end in itertools.pairwise(self.ends)]
        result = {
            "step": statistics.median(steps[1:]),  # The first two steps are warm-up.
            "steps": steps,
            "first_step": self.ends[0] - self.job["started"],
            "second_scored": self.scored[1] - self.job["started"] if self.scored else None,
            "peak_gb": self.peak_bytes / 2**30,
        }
        if self.job["mean_new_tokens"]:  # Each library draws other lengths, so the steps' times cannot be compared.
            result["tokens_per_second"] = sum(self.tokens[2 : len(self.ends)]) / sum(steps[1:])
        self.path.with_suffix(".result").write_text(json.dumps(result | more))


def _peak_resident_bytes():
    """From Linux's own record: `getrusage` would count the parent's peak too."""
    lines = Path(f"/proc/{os.getpid()}/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))
