"""Tries the recipes in turn, says why each was passed over, and remembers that so as not to try it at every start."""

from collections.abc import Sequence
from pathlib import Path

from strata_cli.installer.compilers import find_compiler
from strata_cli.installer.hardware import SetupError, System
from strata_cli.installer.jobs import StepError, run_steps, say
from strata_cli.installer.recipes import Recipe, find_recipes
from strata_cli.installer.steps import Planner, Step
from strata_cli.installer.wheels import WheelSource, available_kinds, find_wheel_source, is_source_build_wanted


class Attempts:
    def __init__(self, root: Path, system: System, extras: Sequence[str], arguments: Sequence[str]) -> None:
        """`arguments` are those that `strata` is about to be run with."""
        self._root, self._system, self._extras, self._arguments = root, system, extras, arguments
        self._planner = Planner(root, system)
        self.python, self.records = self._planner.python, root / ".venv" / "setup"
        self._passed_over_file = self.records / "passed-over.txt"
        recipes = find_recipes(system, root / ".venv")
        wants_source = is_source_build_wanted(system, arguments)
        self._all_recipes = [recipe for recipe in recipes if not (recipe.wheel and wants_source)]

    def _pending(self, steps: Sequence[Step]) -> list[Step]:
        done = {path.stem: path.read_text() for path in self.records.glob("*.done")} if self.python.exists() else {}
        return [step for step in steps if done.get(step.name) != step.fingerprint]

    def _is_installed(self, recipe: Recipe) -> bool:
        checks = [self._planner.check_step(recipe)] if recipe.wheel else []
        return not self._pending([self._planner.llama_step(recipe), *checks])

    def _passed_over(self) -> set[str]:
        """The fingerprints of the recipes that could not be had, or that failed."""
        return set(self._passed_over_file.read_text().split()) if self._passed_over_file.exists() else set()

    def _worth_trying(self) -> list[Recipe]:
        """What is installed gives way only to a better backend that has not been tried, as after a new driver."""
        recipes = self._all_recipes
        installed = next((recipe for recipe in recipes if not recipe.obstacle and self._is_installed(recipe)), None)
        if installed is None:
            return recipes
        place, passed_over = recipes.index(installed), self._passed_over()
        better = [recipe for recipe in recipes[:place] if recipe.backend != installed.backend and not recipe.obstacle]
        untried = [recipe for recipe in better if self._planner.llama_step(recipe).fingerprint not in passed_over]
        return untried + recipes[place:]

    def is_up_to_date(self) -> bool:
        best = self._worth_trying()[0]
        return not best.obstacle and not self._pending(self._planner.steps(best, self._extras))

    def _with_wheels_at_hand(self, recipes: Sequence[Recipe], source: WheelSource) -> list[Recipe]:
        """Leaves out the wheels that can't be had, and says so."""
        wanted = [recipe for recipe in recipes if recipe.wheel and not self._is_installed(recipe)]
        if source.index is None:  # a wheel there has no kind, so it is tried as each backend's best
            asked = list({recipe.backend: recipe for recipe in reversed(wanted)}.values())
        else:
            asked = wanted
        kinds, log = [str(recipe.wheel) for recipe in asked], self.records / "wheels.log"
        found = available_kinds(self._system, self.python, source, self._planner.llama_requirement, kinds, log)
        kept = [recipe for recipe in recipes if recipe not in wanted or recipe.wheel in found]
        served = {recipe.backend for recipe in kept if recipe.wheel}
        if lacking := [*dict.fromkeys(recipe.backend for recipe in wanted if recipe.backend not in served)]:
            say(f"No prebuilt llama.cpp for {' or '.join(lacking)} can be had from {source}. See {log}.")
        return kept

    def _run(self, planner: Planner, recipe: Recipe) -> None:
        if recipe.obstacle:
            raise SetupError(recipe.obstacle)
        steps = self._pending(planner.steps(recipe, self._extras))
        if self._arguments and any(step.name == "llama.cpp" for step in steps):
            steps.append(planner.model_step(self._arguments))
        run_steps(steps, self.records)

    def _first_that_works(self, planner: Planner, recipes: Sequence[Recipe]) -> Recipe:
        for recipe in recipes[:-1]:
            if recipe.obstacle:
                say(recipe.obstacle)
                continue
            try:
                self._run(planner, recipe)
            except StepError as error:
                if not error.step.tries_recipe:
                    raise
                say(f"{error}\nTrying the next way to get llama.cpp.")
            else:
                return recipe
        self._run(planner, recipes[-1])
        return recipes[-1]

    def run(self) -> None:
        """Needs the virtual environment."""
        compiler, candidates = find_compiler(self._system, self._root / ".venv"), self._worth_trying()
        recipes, source = candidates, None
        if not candidates[0].obstacle and self._is_installed(candidates[0]):
            recipes = candidates[:1]
        elif any(recipe.wheel for recipe in candidates):
            source = find_wheel_source(self._system, self.python)
            recipes = self._with_wheels_at_hand(candidates, source)
        chosen = self._first_that_works(Planner(self._root, self._system, compiler, source), recipes)
        better = [recipe for recipe in candidates[: candidates.index(chosen)] if recipe.backend != chosen.backend]
        if better:
            again = f"To try {better[0].backend} again, run the set-up once with STRATA_GPU={better[0].wish}."
            say(f"Strata will use {'only the CPU' if chosen.backend == 'CPU' else chosen.backend}. {again}")
        tried = {self._planner.llama_step(recipe).fingerprint for recipe in better if not recipe.obstacle}
        self._passed_over_file.write_text("\n".join(sorted(self._passed_over() | tried)))
