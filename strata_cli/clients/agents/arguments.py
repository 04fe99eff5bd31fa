"""Reads the arguments that the user gives an agent. What follows a `--` among them is only text."""

from collections.abc import Sequence

from strata_cli.base.errors import StrataError


def split_at_text(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The second part starts with the `--`, if there is one."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    return list(arguments[:end]), list(arguments[end:])


def take_flag(arguments: Sequence[str], long: str, short: str = "") -> tuple[list[str], list[str]]:
    """The flag's values, and the other arguments. It reads `--flag X`, `--flag=X`, `-f X`, `-fX` and `-f=X`."""
    flags, text = split_at_text(arguments)
    values, others, words = [], [], iter(flags)
    for word in words:
        if word == long or (short and word == short):
            if (value := next(words, None)) is None:
                raise StrataError(f"The agent's {word} needs a value.\nGive it one, or leave it out.")
            values.append(value)
        elif word.startswith(f"{long}="):
            values.append(word.partition("=")[2])
        elif short and word.startswith(short):
            values.append(word.removeprefix(short).removeprefix("="))
        else:
            others.append(word)
    return values, others + text


def find_any(arguments: Sequence[str], wanted: Sequence[str]) -> str | None:
    """The first of these flags and subcommands that is among the arguments."""
    may_be_subcommand, follows_flag = True, False
    for word in split_at_text(arguments)[0]:
        is_flag = word.startswith("-")
        name = word.partition("=")[0] if is_flag else word
        if name in wanted and (is_flag or may_be_subcommand):
            return name
        if not is_flag and not follows_flag:  # a word after a flag may be its value, with the subcommand yet to come
            may_be_subcommand = False
        follows_flag = is_flag
    return None
