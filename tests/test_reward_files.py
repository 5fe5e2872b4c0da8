"""Rewards named as file.py:name."""

import multiprocessing
import sys

import pytest

from jaxrlhf import InputError
from tests.rewarding import score

pytestmark = pytest.mark.newest

POOLED = """
import concurrent.futures, multiprocessing
import helpers

def work(number):
    return helpers.FACTOR * number

def reward(answer, method):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        return list(pool.map(work, answer))
"""


def write(folder, name, text, **neighbours):
    folder.mkdir(exist_ok=True)
    for module, content in (neighbours | {name: text}).items():
        (folder / f"{module}.py").write_text(content)
    return {"function": f"{folder / name}.py:reward"}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:os.fork:RuntimeWarning")
@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
@pytest.mark.parametrize("name", ["my rewards.v2", "math"])
def test_workers_can_import_the_file_under_every_start_method(tmp_path, method, name):
    reward = write(tmp_path, name, POOLED, helpers="FACTOR = 2")
    assert score(reward | {"arguments": {"method": method}, "timeout": 60}).total.tolist() == [8, 10, 12]


def test_two_files_of_one_name_stay_apart(tmp_path):
    rewards = [write(tmp_path / str(n), "rewards", f"def reward(): return [{n}] * 3") for n in (1, 10)]
    assert score(*rewards).total.tolist() == [11] * 3


@pytest.mark.parametrize(
    "text", ["import utils\ndef reward(): return [utils.N] * 3", "def reward():\n from utils import N\n return [N] * 3"]
)
def test_a_file_never_gets_another_folders_module_for_its_own(tmp_path, text):
    first, second = (write(tmp_path / str(n), "rewards", text, utils=f"N = {n}") for n in (1, 2))
    with pytest.raises(InputError, match="imports .*2/utils.py, but Python would give it .*1/utils.py; rename"):
        score(first, second)
    assert [score(reward).total[0] for reward in (first, second, first)] == [1, 2, 1]


def test_annotations_may_name_what_only_type_checkers_import(tmp_path):
    text = "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n from nowhere import Answer\n"
    reward = write(tmp_path, "typed", text + "def reward(answer: list[Answer]) -> Answer: return answer")
    assert score(reward).total.tolist() == [4, 5, 6]


@pytest.mark.parametrize(
    "text",
    [
        "import sys; sys.exit(0)",
        "def reward(:",
        "def __getattr__(name):\n if name == 'reward': import nowhere\n raise AttributeError",
        "lazy from nowhere import reward",  # Before Python 3.15, a syntax error.
        "lazy import nowhere\ndef reward(): return nowhere.scores",
    ],
)
def test_a_file_that_fails_is_named(tmp_path, text):
    with pytest.raises(InputError, match="broken.py") as caught:
        score(write(tmp_path, "broken", text))
    if "lazy" in text:
        assert ("ModuleNotFoundError" if sys.version_info >= (3, 15) else "SyntaxError") in str(caught.value)
