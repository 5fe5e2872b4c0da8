"""Scoring three fixed responses, for the tests of rewards."""

import types

import numpy as np

from jaxrlhf.io.prompts import Dataset
from jaxrlhf.io.tables import Table
from jaxrlhf.rewards.completions import Completions, TrainerState
from jaxrlhf.rewards.config import RewardConfig
from jaxrlhf.rewards.scorer import Scorer
from tests import tiny

CHAT = [{"role": "user", "content": "the film"}]


def table(prompts=("the film",) * 3, **columns):
    return Table("data", "line", [1, 2, 3], {"prompt": list(prompts), "answer": [4, 5, 6]} | columns)


def batch(texts=(" was good", " was very bad", ""), **columns):
    ids = [[7, tiny.EOS], [7, 8, 4], [tiny.EOS]]
    return Completions(range(3), table(**columns), list(texts), ids, [True, False, True], TrainerState(0, 9, 0.0))


def scorer(*rewards, **columns):
    built = Scorer([RewardConfig(**reward) for reward in rewards], Dataset(table(**columns), None, 1, [0, 1, 2], 0), 6)
    built.load(tiny.one_device(), tiny.config())
    return built


def score(*rewards, given=None):
    given = given or batch()
    columns = dict(given.table.columns)
    return scorer(*rewards, prompts=columns.pop("prompt"), **columns)(
        given, types.SimpleNamespace(mask=np.ones((3, 4)))
    )


def classifier(folder, **settings):
    return scorer({"model": str(folder), **settings}).classifiers[0]


def encode(reward, prompt, completion, finished=True):
    return reward.encode(table([prompt] * 3), 0, completion, finished)
