"""Scoring three fixed responses, for the tests of rewards."""

import types

import numpy as np

from jaxrlhf.io.conversations import read_prompts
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
    rows = table(**columns)
    inputs = read_prompts(rows.columns["prompt"])
    return Completions(range(3), rows, inputs, list(texts), ids, [True, False, True], TrainerState(0, 9, 0.0))


def dataset(**columns):
    rows = table(**columns)
    return types.SimpleNamespace(table=rows, inputs=read_prompts(rows.columns["prompt"]), samples=[0, 1, 2])


def scorer(*rewards, **columns):
    built = Scorer([RewardConfig(**reward) for reward in rewards], dataset(**columns), 6)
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
    return reward.encode(dataset(prompts=[prompt] * 3), 0, completion, finished)
