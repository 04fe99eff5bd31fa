"""Tries the recipes in turn, and says why each was passed over. What is installed stays unless one is better."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from strata_cli.installer.choice import Choice, kept_wishes, last_choice, present_wishes, save_choice
from strata_cli.installer.compilers import find_compiler, site_packages
from strata_cli.installer.hardware import SetupError, System
from strata_cli.installer.jobs import StepError, run_steps, say
from strata_cli.installer.recipes import Recipe, find_recipes, gpu_wish
from strata_cli.installer.steps import Planner, Step
from strata_cli.installer.wheels import WheelSource, available_kinds, find_wheel_source, wants_no_wheel, wheels_address

_TRY_AGAIN = "Mend what it names, and run this again."
_WHEELS_PER_BACKEND = 2  # CUDA has many, each a large download, and a fault seldom lies in the release


class Attempts:
    def __init__(self, root: Path, system: System, extras: Sequence[str], arguments: Sequence[str]) -> None:
        """`arguments` are those that `strata` is about to be run with."""
        self._root, self._extras, self._arguments = root, extras, arguments
        self._last, self._present_wishes = last_choice(root, system), present_wishes(system, arguments)
        self._wishes = kept_wishes(self._last, system) | self._present_wishes
        self._is_afresh = gpu_wish(system) == "auto"
        self._system = replace(system, environment={**system.environment, **self._wishes})
        self._planner = Planner(root, self._system)
        self._records = root / ".venv" / "setup"
        self._recipes = [recipe for recipe in find_recipes(self._system, root / ".venv") if self._is_allowed(recipe)]

    def _is_allowed(self, recipe: Recipe) -> bool:
        return not (recipe.wheel and wants_no_wheel(self._system))

    def _pending(self, steps: Sequence[Step]) -> list[Step]:
        records = self._records.glob("*.done") if self._planner.python.exists() else ()
        done = {path.stem: path.read_text() for path in records}
        return [step for step in steps if done.get(step.name) != step.fingerprint]

    def _is_installed(self, recipe: Recipe) -> bool:
        checks = [self._planner.check_step(recipe)] if recipe.wheel else []
        return not recipe.obstacle and not self._pending([self._planner.llama_step(recipe), *checks])

    def _worth_trying(self) -> list[Recipe]:
        """What is installed gives way only to a better backend that has not been tried, as after a new driver."""
        last, found = self._last.recipe, {recipe.backend for recipe in self._recipes} - {"CPU"}
        if last and last.backend not in (*found, "CPU") and found:  # another maker's card has taken its card's place
            last = None
        # The last recipe may not be found again: its compiler has gone, or the card's driver is being updated.
        known = [*self._recipes, last] if last and self._is_allowed(last) else self._recipes
        if installed := next(filter(self._is_installed, known), None):
            better = [recipe for recipe in self._recipes if recipe.rank < installed.rank and not recipe.obstacle]
            return [*(recipe for recipe in better if self._mark(recipe) not in self._last.passed_over), installed]
        if last and self._wishes != self._last.wishes:  # such as --rpc, which is not worth the GPU unless the user says
            return [recipe for recipe in self._recipes if recipe.rank <= last.rank] or self._recipes
        return self._recipes

    def _mark(self, recipe: Recipe) -> str:
        """Stands for it among those that were passed over. A wheel from another place is another matter."""
        address = wheels_address(self._system) if recipe.wheel else ""  # which may hold a password
        return hashlib.sha256((self._planner.llama_step(recipe).fingerprint + address).encode()).hexdigest()

    def is_up_to_date(self) -> bool:
        best = self._worth_trying()[0]
        is_recorded = Choice(best, self._wishes, self._last.passed_over, self._is_afresh) == self._last
        return is_recorded and not self._pending(self._planner.steps(best, self._extras))

    def _with_wheels_at_hand(self, recipes: Sequence[Recipe], source: WheelSource) -> list[Recipe]:
        """Leaves out the wheels that can't be had, and says so."""
        wanted = [recipe for recipe in recipes if recipe.wheel and not self._is_installed(recipe)]
        backends = {recipe.backend: [str(r.wheel) for r in wanted if r.backend == recipe.backend] for recipe in wanted}
        # Among pip's own sources a wheel has no kind, so it is tried as each backend's best.
        asked = [kind for kinds in backends.values() for kind in (kinds if source.index else kinds[:1])]
        log, requirement = self._records / "wheels.log", self._planner.llama_requirement
        found = available_kinds(self._system, self._planner.python, source, requirement, asked, log)
        at_hand = {name: [k for k in kinds if k in found][:_WHEELS_PER_BACKEND] for name, kinds in backends.items()}
        if lacking := [backend for backend, kinds in at_hand.items() if not kinds]:
            say(f"No prebuilt llama.cpp for {' or '.join(lacking)} can be had from {source}. See {log}.")
            if source.advice:
                say(source.advice)
        return [recipe for recipe in recipes if recipe not in wanted or recipe.wheel in at_hand[recipe.backend]]

    def _llama_stamp(self) -> list[int]:
        """Changes when pip replaces llama.cpp."""
        listings = site_packages(self._root / ".venv").glob("llama_cpp_python-*.dist-info/RECORD")
        return [path.stat().st_mtime_ns for path in listings]

    def _run(self, planner: Planner, recipe: Recipe) -> None:
        if not self._pending([planner.llama_step(recipe)]):
            run_steps(self._pending(planner.steps(recipe, self._extras)), self._records)
            return
        paths = (self._records / "llama.cpp.done", self._records / "check.done")
        earlier = {path: path.read_text() for path in paths if path.exists()}
        stamp = self._llama_stamp()
        (self._records / "check.done").unlink(missing_ok=True)
        head_start = [planner.model_step(self._arguments)] if self._arguments else []
        try:
            run_steps([*self._pending(planner.steps(recipe, self._extras)), *head_start], self._records)
        except (StepError, KeyboardInterrupt):
            if self._llama_stamp() == stamp:
                for path, fingerprint in earlier.items():
                    path.write_text(fingerprint)
            raise

    def _first_that_works(self, planner: Planner, recipes: Sequence[Recipe]) -> Recipe:
        problem = ""
        for recipe in recipes:
            if problem:
                say(f"{problem}\nTrying the next way to get llama.cpp.")
            problem = recipe.obstacle
            if problem:
                continue
            try:
                self._run(planner, recipe)
            except StepError as error:
                problem = str(error)
                if not error.step.tries_recipe:
                    raise SetupError(f"{problem}\n{_TRY_AGAIN}") from None
            else:
                return recipe
        lines = [problem] if recipes[-1].obstacle else [problem, _TRY_AGAIN]
        if recipes[-1].backend not in ("CPU", "Metal"):
            lines.append("STRATA_GPU=auto takes the best that can be had, and STRATA_GPU=none does without the GPU.")
        raise SetupError("\n".join(lines))

    def run(self) -> None:
        """Needs the virtual environment."""
        compiler, candidates = find_compiler(self._system, self._root / ".venv"), self._worth_trying()
        recipes, source = candidates, None
        if not self._is_installed(candidates[0]):
            if kept := [f"{name}={value}" for name, value in self._wishes.items() if name not in self._present_wishes]:
                say(f"Keeping {' and '.join(kept)} from the last set-up. STRATA_GPU=auto chooses afresh.")
            if any(recipe.wheel for recipe in candidates):
                source = find_wheel_source(self._system, self._planner.python)
                recipes = self._with_wheels_at_hand(candidates, source)
        chosen = self._first_that_works(Planner(self._root, self._system, compiler, source), recipes)
        better = [recipe for recipe in candidates if recipe.rank < chosen.rank]
        if better:
            again = f"To try {better[0].backend} again, run the set-up once with STRATA_GPU={better[0].wish}."
            say(f"Strata will use {'only the CPU' if chosen.backend == 'CPU' else chosen.backend}. {again}")
        passed_over = {*self._last.passed_over, *(self._mark(recipe) for recipe in better if not recipe.obstacle)}
        save_choice(self._root, Choice(chosen, self._wishes, sorted(passed_over), self._is_afresh))
