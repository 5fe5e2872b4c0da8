"""The errors that the command line reports as one line, without a traceback."""


class InputError(ValueError):
    """A setting, file, model or reward that cannot be used. The message names the cause."""


class TrainingError(RuntimeError):
    """A run that cannot go on. Its checkpoints are intact."""


class Interrupted(RuntimeError):
    """A run that was asked to stop, and can be resumed."""


def first_line(error: BaseException) -> str:
    """A library's often lengthy message, cut down to fit in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def printable(text: str, *, prose: bool = False) -> str:
    """With control characters spelt out, so that it cannot drive a terminal or a page.

    `prose` keeps its lines, tabs, special spaces and joiners.
    """
    kept = "\n\t\xa0\u200c\u200d\u202f\u3000" * prose
    return "".join(x if x.isprintable() or x in kept else repr(x)[1:-1] for x in text)
