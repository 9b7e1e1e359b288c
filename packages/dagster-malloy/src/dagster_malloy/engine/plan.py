"""What a run has to do, and in which order. It is plain data: nothing here runs anything."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from dagster_malloy.engine.models import Check, Key, Model, ModelGraph, key_text
from dagster_malloy.engine.rules import ColumnRule
from dagster_malloy.engine.targets import Resolver
from malloy_core.project.graph import in_order


@dataclass(frozen=True)
class Selection:
    """The models to materialize, and the checks to run."""

    models: Collection[Key]
    checks: Collection[Check]
    left_out: Collection[Check] = ()
    """Blocking checks that run only if selected: the run leaves them out, or has run them."""
    reasons: Mapping[Key, str] = field(default_factory=dict)
    """Why `--changed` chose each model, such as "its SQL changed"."""

    @classmethod
    def everything(cls, graph: ModelGraph) -> "Selection":
        return cls(graph.own.keys(), graph.checks)


@dataclass(frozen=True, eq=False)
class Task:
    """A model with the checks that can block it, or checks alone.

    With neither, it only keeps the order between tasks that an unselected asset lies between.
    """

    key: Key
    model: Model | None = None
    checks: Sequence[Check] = ()
    needs: Sequence["Task"] = field(default=(), repr=False)
    parts: Sequence["Task"] = field(default=(), repr=False)
    """The tasks that it joins. If one of them has to be skipped, the others still run."""
    reason: str = ""
    """See `Selection.reasons`."""
    follows: Sequence["Task"] = field(default=(), repr=False)
    """The tasks that it waits for, and runs after even if they fail."""

    @classmethod
    def joining(cls, parts: Sequence["Task"]) -> "Task":
        """Return one task for the checks of several, which are on the same asset."""
        checks = [check for part in parts for check in part.checks]
        needs = list(dict.fromkeys(need for part in parts for need in part.needs))
        return cls(parts[0].key, None, checks, needs, parts)

    @property
    def is_empty(self) -> bool:
        return not (self.model or self.checks)

    def has_only(self, checks: Collection[Check]) -> bool:
        """Tell whether it has checks, and nothing but these."""
        return bool(not self.model and self.checks and all(c in checks for c in self.checks))

    @property
    def label(self) -> str:
        names = "" if self.model else f"{', '.join(check.name for check in self.checks)} on "
        return names + key_text(self.key)


class Planner:
    """Works out the tasks of a selection.

    `graphs` has every check of the code location, since a blocking one runs before anything is
    built from what it guards, whether or not it is selected. `guards` has those on each model's
    inputs, including inputs that the graph does not show.
    """

    def __init__(
        self,
        resolver: Resolver,
        selection: Selection,
        graphs: Mapping[Check, ModelGraph],
        extra_edges: Mapping[Key, Sequence[Key]],
        guards: Mapping[Key, Collection[Check]],
    ) -> None:
        self._resolver, self._graph, self._graphs = resolver, resolver.graph, graphs
        self._selected = {key: self._graph.own[key] for key in sorted(selection.models)}
        self._reasons = selection.reasons
        self._chosen = sorted(selection.checks, key=lambda check: (check.key, check.name))
        self._edges = {key: list(needs) for key, needs in extra_edges.items()}
        self._blocking: dict[Key, list[Check]] = {}

        chosen, left_out = set(self._chosen), set(selection.left_out)
        exposed = self._unaudited_inputs()
        readers: dict[Check, list[Key]] = {}
        for key in self._selected:
            for check in guards.get(key, ()):
                readers.setdefault(check, []).append(key)
        for check in graphs:
            unasked = check.key not in self._selected and check not in left_out
            if not (check.blocks and (check in chosen or unasked)) or self._audits_table(check):
                continue
            held = self._hold(readers.get(check, ()), check)
            if held or check in chosen or check.key in exposed:
                self._add(check, check.key, check.needs)

    def tasks(self) -> list[Task]:
        """Return the tasks, each after those that it needs."""
        others = [check for check in self._chosen if not check.blocks]
        roots = [*self._selected, *self._blocking, *(k for c in others for k in (c.key, *c.needs))]
        tasks: dict[Key, Task] = {}
        for key in in_order(roots, self._needs):
            # Only the check of another load can name an asset that is built from this one.
            before = {other: tasks[other] for other in self._needs(key) if other in tasks}
            follows = [before.pop(other) for other in self._optional(key) if other in before]
            model, checks = self._selected.get(key), self._blocking.get(key, ())
            reason = self._reasons.get(key, "")
            tasks[key] = Task(key, model, checks, [*before.values()], (), reason, follows)
        # An asset's column checks share a statement, and so a task.
        after: dict[object, list[Task]] = {}
        for check in others:
            task = Task(check.key, None, [check], [tasks[key] for key in (check.key, *check.needs)])
            after.setdefault(
                check.node if isinstance(check.rule, ColumnRule) else check, []
            ).append(task)
        return [*tasks.values(), *map(Task.joining, after.values())]

    def _needs(self, key: Key) -> list[Key]:
        model = self._graph.models.get(key)
        return [*(model.needs if model else ()), *self._edges.get(key, ())]

    def _optional(self, key: Key) -> list[Key]:
        """Return the rollups that a model can do without. A blocking check must pass as ever."""
        model, edges = self._graph.models.get(key), self._edges.get(key, ())
        rollups = model.rollups if model else ()
        return [each for each in rollups if each not in self._blocking and each not in edges]

    def _add(self, check: Check, guarded: Key, needs: Sequence[Key]) -> None:
        self._blocking.setdefault(guarded, []).append(check)
        self._edges.setdefault(guarded, []).extend(needs)

    def _hold(self, readers: Sequence[Key], check: Check) -> bool:
        """Make models wait for a check, unless it needs them. Tell whether any now waits."""
        needed = set(in_order([check.key, *check.needs] if readers else (), self._needs))
        held = [key for key in readers if key not in needed]
        for key in held:
            self._edges.setdefault(key, []).append(check.key)
        return bool(held)

    def _unaudited_inputs(self) -> set[Key]:
        """Return what the run builds from, down to the tables, whose rows have been audited."""

        def is_table(model: Model | None) -> bool:
            return bool(model and model.role != "view" and self._resolver.is_stored(model))

        def reads(key: Key) -> Sequence[Key]:
            model = self._graph.models.get(key)
            return model.reads if model and not is_table(model) else ()

        built = (model for model in self._selected.values() if model.role != "source")
        inputs = in_order((key for model in built for key in model.reads), reads)
        return {key for key in inputs if not is_table(self._graph.models.get(key))}

    def _audits_table(self, check: Check) -> bool:
        """Move a check on a source to the build of the table that the source starts from.

        That is impossible if the check also needs something that is built from that table.
        """
        sources = self._graphs[check].models

        def needs_of_source(key: Key) -> Sequence[Key]:
            source = sources.get(key)
            return source.needs if source and source.role == "source" else ()

        start = self._graphs[check].beneath_sources(check.key)
        model = self._selected.get(self._resolver.inputs.aliases.get(start, start))
        if not (model and model.target) or model.key == check.key:
            return False
        read = in_order([check.key, *check.needs], needs_of_source)
        needs = [key for key in read if not needs_of_source(key) and key not in (start, model.key)]
        if model.key in in_order(needs, self._needs):
            return False
        self._add(check, model.key, needs)
        return True
