"""Reward functions: users' own, plain and async, and the built-in ones."""

import asyncio
import re
import threading
import time
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrlhf import InputError
from jaxrlhf.rewards import functions
from jaxrlhf.rewards.numbers import final_answer, true_answer
from tests.rewarding import CHAT, batch, score

pytestmark = pytest.mark.newest


def test_functions_are_called_as_trl_calls_them():
    seen = {}

    def everything(prompts, completions, completion_ids, log_metric, log_extra, **rest):
        seen.update(rest, completions=completions, ids=completion_ids, thread=threading.current_thread())
        prompts[0][0]["content"] = "changed"
        log_metric("parsed", 0.5)
        log_extra("note", ["x", "y", "z"])
        return np.array([0.7, 1, 2])

    given = batch(prompts=[CHAT] * 3)
    scaled = {"function": lambda Answer, by: [x * by for x in Answer], "arguments": {"by": 2}, "weight": 0.05}
    scores = score({"function": everything}, scaled, given=given)
    assert_allclose(scores.total, [1.1, 1.5, 2.6], rtol=1e-6)
    assert seen["completions"][0] == [{"role": "assistant", "content": " was good"}] and seen["ids"][0] == [7, 2]
    assert (seen["answer"], seen["trainer_state"].max_steps, seen["thread"]) == ([4, 5, 6], 9, threading.main_thread())
    assert (scores.metrics["parsed"], given.extras) == (0.5, {"note": ["x", "y", "z"]})
    assert CHAT[0]["content"] == "the film"


@pytest.mark.oracle
def test_functions_in_the_style_of_trls_users_run_unchanged():
    import math_verify

    def accuracy_reward(completions, solution, **kwargs):
        golds = [math_verify.parse(text) for text in solution]
        replies = [math_verify.parse(completion[0]["content"]) for completion in completions]
        return [
            float(math_verify.verify(gold, reply)) if gold else None for gold, reply in zip(golds, replies, strict=True)
        ]

    def format_reward(completions, **kwargs):
        return [1.0 if re.match(r"<think>.*</think>", completion[0]["content"]) else 0.0 for completion in completions]

    texts = [r"<think>half</think> $\boxed{0.5}$", "$3$", "$4$"]
    given = batch(texts, prompts=[CHAT] * 3, solution=[r"$\frac{1}{2}$", "$2$", "unknown"])
    parts = score({"function": accuracy_reward}, {"function": format_reward}, given=given).parts
    assert parts == {"accuracy_reward": [1, 0, None], "format_reward": [1, 0, 0]}


def test_none_adds_nothing_and_a_row_of_nones_is_unscored():
    parts = {1: [1, None, None], 2: [3, 2, None], 0: [9, 9, 9]}
    scores = score(*({"function": lambda part=part: part, "weight": weight} for weight, part in parts.items()))
    assert scores.total.tolist() == [7, 4, 0] and scores.scored.tolist() == [True, True, False]
    assert scores.metrics == {"reward/<lambda>": 1, "reward/<lambda>_2": 2.5, "reward/<lambda>_3": 9}


def test_rewards_for_each_token_add_to_those_for_the_response():
    scores = score(
        {"function": lambda: [[1, 2], np.array([3, 0, 4]), None], "name": "each"}, {"builtin": "length", "weight": 10}
    )
    assert scores.per_token.tolist() == [[1, 22, 0, 0], [3, 0, 34, 0], [10, 0, 0, 0]]
    assert scores.parts["each"] == [3, 7, None]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: [1, float("nan"), 3], r"mine returned nan for sample 1 \(data, line 2"),
        (lambda: [1, 2, 1e39], "for sample 2"),
        (lambda: ["1", 2, 3], "returned '1' for sample 0"),
        (lambda: [1, [1, 2], 3], "for sample 1 .* each of its 3 tokens"),
        (lambda: [1, 2], "2 scores for 3 completions"),
        (lambda: 1.0, "returned 1.0 for 3 completions"),
        (lambda: 1 / 0, r"mine raised ZeroDivisionError: division by zero \(test_rewards.py, line \d+\)"),
        (lambda solution: [], "missing a required argument: 'solution'.*completion_ids.*answer"),
        ("nowhere.py:f", "nowhere.py does not exist"),
        ("json:nothing", "json has no function 'nothing'"),
        ("no_such_module:f", "ModuleNotFoundError"),
        ("brevity", "file.py:name or module:name"),
    ],
)
def test_a_bad_function_is_named(function, message):
    with pytest.raises(InputError, match=message):
        score({"function": function, "name": "mine"})


class TestAsync:
    @pytest.fixture(autouse=True)
    def _short_pauses(self, monkeypatch):
        monkeypatch.setattr(functions, "FIRST_PAUSE_SECONDS", 0.001)

    def test_they_run_beside_each_other_and_beside_plain_functions(self):
        meeting = threading.Barrier(3, timeout=20)

        async def judge(answer):
            await asyncio.to_thread(meeting.wait)
            return answer

        def plain(answer):
            meeting.wait()
            return answer

        assert score({"function": plain}, {"function": judge}, {"function": judge}).total.tolist() == [12, 15, 18]

    def test_calls_keep_to_the_limit_and_their_rows_keep_their_order(self):
        active, counts = set(), []

        async def judge(answer, log_extra):
            active.add(answer[0])
            counts.append(len(active))
            await asyncio.sleep(0.1 if answer == [4] else 0.01)
            active.remove(answer[0])
            log_extra("seen", answer)
            return answer

        given = batch()
        assert score({"function": judge, "rows_per_call": 1, "concurrency": 2}, given=given).total.tolist() == [4, 5, 6]
        assert max(counts) == 2 and given.extras == {"seen": [4, 5, 6]}

    def test_failures_and_timeouts_are_retried_a_bounded_number_of_times(self):
        tries = []

        async def judge(answer, log_metric):
            tries.append(None)
            log_metric("try", len(tries))
            if len(tries) == 1:
                raise ConnectionError("refused")
            await asyncio.sleep(99 * (len(tries) == 2))
            return answer

        assert score({"function": judge, "timeout": 0.2}).metrics == {"try": 3, "reward/judge": 5}
        for retries, message in [
            (0, "raised ConnectionError: refused .* last of 1 tries"),
            (1, "no answer in 0.2 s, on the last of 2"),
        ]:
            tries.clear()
            with pytest.raises(InputError, match=message):
                score({"function": judge, "timeout": 0.2, "retries": retries})
            assert len(tries) == retries + 1

    def test_one_that_never_awaits_does_not_hang_the_run(self):
        async def stuck(answer):
            time.sleep(0.5)
            return answer

        with pytest.raises(InputError, match="blocks its event loop"):
            score({"function": stuck, "timeout": 0.05, "retries": 0})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("so 3 + 4 = 7\n#### 7", 7),
        ("#### $1,234.50.", "1234.5"),
        ("#### 72 clips", 72),
        ("#### **-3**", -3),
        ("#### .5", "1/2"),
        (r"\boxed{1} or rather \boxed{\frac{3}{4}}", "3/4"),
        (r"#### 2 no: \boxed{\$10{,}000 \text{ a year}}", 10000),
        (r"\boxed{18.0}", 18),
        ("the answer is 7", None),
        (r"\boxed{7", None),
        (r"\boxed{2\sqrt{3}}", None),
        (r"\boxed{1, 2}", None),
        ("#### 1,5", None),
        ("#### 12e999999999", None),
        ("#### 12 + 3", None),
        ("#### 1/0", None),
        ("#### 2. Subtract", None),
        ("#### 2) Subtract the rest", None),
        ("#### 2.1 Subtract\nthen go on", None),
        ("#### Step 2", None),
        ("##### 2", None),
        ("#### 18 Dollars", 18),
        ("\\boxed{18}\n#### Check", 18),
        ("#### 18\n#### 3. Check the sum", 18),
        ("#### 18\n#### 12 + 3", None),
        (r"\boxed{18} no: \boxed{x}", None),
        ("#### €18", 18),
        ("#### 0,125", "1/8"),
        ("#### 10,125", 10125),
        ("#### 2 1/2 cups", "5/2"),
    ],
)
def test_final_answers(text, expected):
    assert final_answer(text) == (None if expected is None else Fraction(expected))


@pytest.mark.oracle
@pytest.mark.parametrize(
    "latex",
    [
        r"2\frac{1}{2}", r"-2\frac{1}{2}", r"\frac12", r"-\dfrac{3}{4}", r"\frac{-3}{4}", r"\text{18}", r"\textbf{18}",
        r"\$18", "0.00001", "1,234", r"1{,}234.5", r"18 \text{ cm}", r"90^\circ", "3/4",
    ],
)  # fmt: skip
def test_boxed_numbers_are_those_of_math_verify(latex):
    import math_verify

    theirs = math_verify.parse(rf"$\boxed{{{latex}}}$")[0]
    assert final_answer(rf"\boxed{{{latex}}}") == Fraction(str(theirs.doit()))
    assert final_answer(rf"#### \({latex}\)") == final_answer(rf"\boxed{{{latex}}}")


def test_true_answers_as_data_files_hold_them():
    cells = [0.00001, "0.00001", 1e21, "0,125", "1,000", 18, "1,5"]
    assert [true_answer(x) for x in cells] == [Fraction("1e-5")] * 2 + [10**21, Fraction(1, 8), 1000, 18, None]


def test_built_in_rewards():
    given = batch(["#### 1000", r" \boxed{5} ", "6"], answer=[r"\boxed{1,000}", "2 + 3\n#### 5", 6])
    rewards = [
        {"builtin": "numeric_answer"},
        {"builtin": "regex", "arguments": {"pattern": r"\d$"}},
        {"builtin": "regex", "arguments": {"pattern": r"\S+", "whole": True}},
        {"builtin": "length", "arguments": {"target": 2}},
    ]
    assert list(score(*rewards, given=given).parts.values()) == [[1, 1, 0], [1, 0, 1], [0, 1, 1], [0, -1, -1]]


def test_chrf_and_bleu_on_worked_numbers():
    given = batch([" a b c d", "a b", ""], reference=["a b c d", ["a b c d"], "a"])
    parts = score({"builtin": "chrf"}, {"builtin": "bleu"}, given=given).parts
    recall = (2 / 4 + 1 / 3) / 2  # Of single characters and of pairs; precision is 1.
    assert_allclose(parts["chrf"], [1, 5 * recall / (4 + recall), 0], atol=1e-6)
    assert_allclose(parts["bleu"], [1, np.exp(1 - 4 / 2), 0], atol=1e-6)


def test_a_built_in_reward_reads_verls_ground_truth():
    given = batch(["#### 4", "#### 4", "#### 6"], reward_model=[{"style": "rule", "ground_truth": x} for x in "456"])
    scores = score({"builtin": "numeric_answer", "arguments": {"column": "reward_model.ground_truth"}}, given=given)
    assert scores.per_token.sum(-1).tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ({"builtin": "numeric_answer", "arguments": {"column": "prompt"}}, "line 1: `prompt` holds no number"),
        ({"builtin": "chrf"}, "no `reference` column"),
        ({"builtin": "regex", "arguments": {"pattern": "("}}, "argument pattern"),
        ({"builtin": "length", "arguments": {"tagret": 3}}, "argument tagret"),
    ],
)
def test_a_built_in_reward_checks_its_arguments_and_data(reward, message):
    with pytest.raises(InputError, match=message):
        score(reward)
