"""Setting rows aside for evaluation."""

import numpy as np

from jaxrlhf.errors import InputError


def split_rows(size: int, holdout: int) -> tuple[list[int], list[int]]:
    """The rows to train on and those held out. No seed changes them, so that runs can be compared."""
    if holdout >= size:
        raise InputError(f"eval.holdout ({holdout}) leaves none of the {size} rows to train on")
    held = np.random.default_rng(0).permutation(size) < holdout
    return np.flatnonzero(~held).tolist(), np.flatnonzero(held).tolist()
