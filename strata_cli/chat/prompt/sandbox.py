"""The Jinja that chat templates run in: transformers' dialect, sandboxed, and able to stop when a client leaves."""

import json
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment

from strata_cli.base.cancellation import stop_if_cancelled


class _GenerationTag(Extension):
    """transformers' {% generation %} only marks text for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(SandboxedEnvironment):
    """Not the immutable kind, since Kimi's templates append to lists. So give a template its own copy of its input."""

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        stop_if_cancelled()
        return super().call(context, function, *arguments, **keywords)

    def getattr(self, obj: Any, attribute: str) -> Any:
        stop_if_cancelled()
        return super().getattr(obj, attribute)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """As in transformers, and unlike Jinja's own, it doesn't escape HTML. Escapes would hide the seams in a text."""
    return json.dumps(list(value) if isinstance(value, Iterator) else value, ensure_ascii=False, **layout)


def _is_outer_flag(test: nodes.Node, loop: nodes.For) -> bool:
    """True for an expression such as `search.found`, which is the same in each pass unless the loop's body sets it."""
    if not (isinstance(test, nodes.Getattr) and isinstance(test.node, nodes.Name)):
        return False
    return isinstance(loop.target, nodes.Name) and test.node.name not in ("loop", loop.target.name)


def _break_when_done(loop: nodes.For) -> None:
    """Adds the `break` that a template leaves out, because not every Jinja has one. The text stays the same.

    Gemma 4's template searches the history for each message like this, which takes quadratic time:

        {% for j in range(...) %}{% if not search.found %}...{% endif %}{% endfor %}
        {% for j in range(...) %}{% if search.stopped %}{% elif ... %}...{% endif %}{% endfor %}

    Once a pass has run nothing, the flag can't change, so no later pass would run anything either.
    """
    counts = isinstance(loop.iter, nodes.Call) and loop.iter.node == nodes.Name("range", "load")
    if not counts or loop.else_ or loop.test or len(loop.body) != 1 or not isinstance(loop.body[0], nodes.If):
        return
    branch = loop.body[0]
    leave: list[nodes.Node] = [nodes.Break(lineno=branch.lineno)]
    has_other_branches = branch.elif_ or branch.else_
    if _is_outer_flag(branch.test, loop) and not branch.body:
        branch.body = leave
    elif isinstance(branch.test, nodes.Not) and _is_outer_flag(branch.test.node, loop) and not has_other_branches:
        branch.else_ = leave


def compile_template(source: str, bos_text: str, eos_text: str) -> jinja2.Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag])
    sandbox.filters |= {"tojson": _to_json, "from_json": json.loads}
    sandbox.globals |= {
        "raise_exception": _refuse,
        "strftime_now": lambda layout: datetime.now().strftime(layout),
        "bos_token": bos_text,
        "eos_token": eos_text,
        "functions": "",  # FireFunction's template fails without these two
        "datetime": "",
    }
    tree = sandbox.parse(source)
    for loop in list(tree.find_all(nodes.For)):
        _break_when_done(loop)
    return sandbox.from_string(tree)
