"""The rewards that come with jaxrlhf. Each is built from the data and its arguments, which it checks at once."""

import inspect
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Annotated, Any

import pydantic

from jaxrlhf.errors import InputError
from jaxrlhf.io.tables import Table
from jaxrlhf.rewards.completions import Completions
from jaxrlhf.rewards.numbers import final_answer, true_answer

Builtin = Callable[[Completions], list[float]]


def numeric_answer(table: Table, *, column: str = "answer") -> Builtin:
    """1 if the completion's final answer is exactly the column's, else 0."""

    def truths(table: Table) -> list[Fraction | None]:
        return [true_answer(value) for value in table.column(column)]

    if None in (every := truths(table)):
        raise InputError(f"{table.where(every.index(None))}: `{column}` holds no number: alone, after #### or boxed")
    return lambda batch: [float(final_answer(x) == y) for x, y in zip(batch.texts, truths(batch.table), strict=True)]


def regex(_table: Table, *, pattern: re.Pattern[str], whole: bool = False) -> Builtin:
    """1 if the pattern is found in the completion or, if `whole`, is all of it but outer white space; else 0."""
    return lambda batch: [
        float(bool(pattern.fullmatch(x.strip()) if whole else pattern.search(x))) for x in batch.texts
    ]


def length(_table: Table, *, target: Annotated[int, pydantic.Field(ge=0)] | None = None) -> Builtin:
    """The response's tokens, or with a `target`, minus their distance from it."""
    return lambda batch: [float(len(ids) if target is None else -abs(len(ids) - target)) for ids in batch.ids]


def chrf(table: Table, *, column: str = "reference", word_order: Annotated[int, pydantic.Field(ge=0)] = 0) -> Builtin:
    """Sentence chrF from 0 to 1. A `word_order` of 2 gives chrF++."""
    import sacrebleu

    return _against_references(sacrebleu.CHRF(word_order=word_order), table, column)


def bleu(table: Table, *, column: str = "reference") -> Builtin:
    """Sentence BLEU from 0 to 1."""
    import sacrebleu

    return _against_references(sacrebleu.BLEU(effective_order=True), table, column)


def _against_references(metric: Any, table: Table, column: str) -> Builtin:
    def references(table: Table) -> list[list[str]]:
        return [value if isinstance(value, list) else [value] for value in table.column(column)]

    for row, texts in enumerate(references(table)):
        if not texts or not all(isinstance(text, str) and text for text in texts):
            raise InputError(f"{table.where(row)}: `{column}` must be a text or a list of texts")
    return lambda batch: [
        metric.sentence_score(text.strip(), texts).score / 100
        for text, texts in zip(batch.texts, references(batch.table), strict=True)
    ]


_FACTORIES: dict[str, Callable[..., Builtin]] = {x.__name__: x for x in (numeric_answer, regex, length, chrf, bleu)}


def column_of(kind: str, arguments: dict[str, Any]) -> list[str]:
    """The column that the reward reads, if it reads one."""
    parameter = inspect.signature(_FACTORIES[kind]).parameters.get("column")
    return [arguments.get("column", parameter.default)] if parameter else []


def make_builtin(kind: str, table: Table, arguments: dict[str, Any]) -> Builtin:
    try:
        return pydantic.validate_call(_FACTORIES[kind])(table, **arguments)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"reward {kind}, argument {problem['loc'][0]}: {problem['msg'].lower()}") from error
