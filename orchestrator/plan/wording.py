"""The words that a row gets from the user's command or script, short of rendering it.

What stands under an `{% if %}` that a row does not meet is none of its words. So a flag can be
added for new rows or for branches, and the rows that have run stay current.
"""

import hashlib
from collections.abc import Collection, Iterable, Iterator
from functools import cache

from jinja2 import Environment, Template, nodes

from orchestrator.config.expressions import Scope
from orchestrator.config.limits import TemplateBudget

Met = tuple[bool | None, ...]
"""For each condition, whether a row meets it. None if that cannot be told before rendering."""


class Wording:
    def __init__(
        self, environment: Environment, sources: Iterable[str], decided: Collection[str]
    ) -> None:
        """A condition is looked at only if all that it reads is among the `decided` names."""
        self._trees: list[nodes.Template] = []
        self._places: dict[int, int] = {}
        self._tests: list[Template] = []
        self._budget = TemplateBudget()
        for source in sources:
            self._trees.append(tree := environment.parse(source))
            assigned = {name.name for name in tree.find_all(nodes.Name) if name.ctx != "load"}
            # Compiling changes a tree, so the conditions are taken from a second one.
            for choice, twin in zip(
                _choices(tree), _choices(environment.parse(source)), strict=True
            ):
                yes = nodes.Output([nodes.TemplateData("y")])
                alone = nodes.Template([nodes.If(twin.test, [yes], [], [])])
                names = {name.name for name in alone.find_all(nodes.Name)}
                if names.isdisjoint(assigned) and names.issubset(decided):
                    self._places[id(choice)] = len(self._tests)
                    alone.set_lineno(1)
                    self._tests.append(environment.from_string(alone))
        self._digest = cache(self._digest_for)

    def digest(self, scope: Scope) -> str | None:
        """None if there are no words."""
        met: list[bool | None] = []
        for test in self._tests:
            try:
                with self._budget:
                    met.append(bool(test.render(scope)))
            except Exception:  # Rendering the row reports it.
                met.append(None)
        return self._digest(tuple(met))

    def _digest_for(self, met: Met) -> str | None:
        text = "\n".join("".join(self._pieces(tree.body, met)) for tree in self._trees)
        lines = (line.strip() for line in text.splitlines())
        code = [line.removesuffix("\\") for line in lines if line and not line.startswith("#")]
        return digest_of(code) if code else None

    def _pieces(self, parts: Iterable[nodes.Node], met: Met) -> Iterator[str]:
        for part in parts:
            if isinstance(part, nodes.TemplateData):
                yield part.data
            elif isinstance(part, nodes.Output | nodes.Block):
                yield from self._pieces(part.iter_child_nodes(), met)
            elif (chosen := self._chosen(part, met)) is not None:
                yield from self._pieces(chosen, met)
            elif not (isinstance(part, nodes.Const) and part.value == ""):
                yield repr(part)

    def _chosen(self, part: nodes.Node, met: Met) -> list[nodes.Node] | None:
        def meets(choice: nodes.Node) -> bool | None:
            return met[self._places[id(choice)]] if id(choice) in self._places else None

        if isinstance(part, nodes.CondExpr) and meets(part) is not None:
            return list(filter(None, [part.expr1 if meets(part) else part.expr2]))
        if not isinstance(part, nodes.If):
            return None
        for branch in (part, *part.elif_):
            if meets(branch) is not False:
                return branch.body if meets(branch) else None
        return part.else_


def _choices(tree: nodes.Template) -> list[nodes.If | nodes.CondExpr]:
    return [*tree.find_all(nodes.If), *tree.find_all(nodes.CondExpr)]


def digest_of(lines: Iterable[str]) -> str:
    """Of the words alone, so that a change of layout is no edit."""
    words = " ".join(word for line in lines for word in line.split())
    return hashlib.sha256(words.encode(errors="replace")).hexdigest()[:12]
