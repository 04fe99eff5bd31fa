"""What the last set-up was asked for and what it chose, so that a plain start doesn't undo either."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from strata_cli.installer.hardware import System
from strata_cli.installer.recipes import Recipe, gpu_wish
from strata_cli.installer.wheels import wants_no_wheel, wheels_address

_FORMAT = 1


@dataclass(frozen=True)
class Choice:
    recipe: Recipe | None = None
    wishes: Mapping[str, str] = field(default_factory=dict)  # environment variables
    passed_over: Sequence[str] = ()  # hashes of the better recipes that could not be had, or that failed
    was_afresh: bool = False  # STRATA_GPU was `auto`. Left set, that must not try everything again at each start.


def choice_file(root: Path) -> Path:
    """It is there once a set-up has succeeded."""
    return root / ".venv" / "setup" / "choice.json"


def save_choice(root: Path, choice: Choice) -> None:
    partial = choice_file(root).with_suffix(".partial")
    partial.write_text(json.dumps({"format": _FORMAT, **asdict(choice)}), encoding="utf-8")
    partial.replace(choice_file(root))


def last_choice(root: Path, system: System) -> Choice:
    """STRATA_GPU=auto sets all of it aside. Naming another backend sets aside the recipe and its wishes."""
    try:
        saved = json.loads(choice_file(root).read_bytes())
        fields = saved["recipe"]
        fields |= {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
        recipe = Recipe(**fields)
        last = Choice(recipe, saved["wishes"], saved["passed_over"], saved["was_afresh"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):  # the set-up then finds out again
        return Choice()
    if gpu_wish(system) == "auto":
        return last if last.was_afresh else Choice()
    return last if gpu_wish(system) in ("", recipe.wish) else Choice(passed_over=last.passed_over)


def kept_wishes(last: Choice, system: System) -> dict[str, str]:
    """Naming a place for wheels takes back a wish for none, unless CMAKE_ARGS still needs a build."""
    wishes = dict(last.wishes)
    if wheels_address(system) and "CMAKE_ARGS" not in wishes:
        wishes.pop("STRATA_WHEELS", None)
    return wishes


def present_wishes(system: System, arguments: Sequence[str]) -> dict[str, str]:
    """What this run asks for, as the variables that say so. STRATA_WHEELS is `none` if no wheel would do."""
    cmake_args, rpc = (system.environment.get(name, "").strip() for name in ("CMAKE_ARGS", "STRATA_RPC"))
    wishes = {"CMAKE_ARGS": cmake_args} if cmake_args else {}
    if (gpu := gpu_wish(system)) not in ("", "auto"):
        wishes["STRATA_GPU"] = gpu
    # No wheel has RPC, and none was built with the user's CMAKE_ARGS.
    wants_rpc = rpc or any(argument.partition("=")[0] == "--rpc" for argument in arguments)
    if wants_rpc or cmake_args or wants_no_wheel(system):
        wishes["STRATA_WHEELS"] = "none"
    return wishes
