"""A component's `translation`, as a translator that also follows other components' keys."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Protocol, get_args

from dagster import AssetKey, AssetSpec

from dagster_malloy.dagster_internals import translation_resolver
from dagster_malloy.engine.graph.keys import asset_key, file_prefix, plain_name, source_key
from dagster_malloy.engine.models import Role
from dagster_malloy.translator import MalloyTableData, MalloyTranslator, MalloyTranslatorData
from malloy_core.errors import ConfigError
from malloy_core.project.files import Scope
from malloy_core.project.graph import in_order


class Component(Protocol):
    """What a translator needs of a `MalloyProjectComponent`."""

    path: str | Path
    select: str | list[str] | None
    exclude: str | list[str] | None
    include_sources: bool
    target_schema: str | None

    @property
    def builds_tables(self) -> bool: ...
    def get_asset_spec(self, data: MalloyTranslatorData) -> AssetSpec: ...
    def get_table_name(self, data: MalloyTranslatorData) -> str: ...
    def get_upstream_asset_key(self, data: MalloyTableData) -> AssetKey: ...


def _kind(data: MalloyTranslatorData) -> str:
    # A stored dashboard has two of these, and the first says what is made.
    return next(role for role in get_args(Role) if role in data.kinds)  # type: ignore[no-any-return]


def _variables(data: MalloyTranslatorData) -> dict[str, Any]:
    return {
        "name": plain_name(data.query_info.name),
        "kind": _kind(data),
        "stem": plain_name(data.file_path.stem),
        "folder": plain_name(data.file_path.parent.name),
        "data": data,
    }


TRANSLATION = translation_resolver(_variables)


class ComponentTranslator(MalloyTranslator):
    """Each definition is translated by the component that selects its file."""

    def __init__(self, component: Component, everyone: Callable[[], Sequence[Component]]):
        self._component = component
        self._everyone = cache(everyone)
        self._scope = _scope(component)
        self._owners = cache(self._find_owners)
        self._upstream: dict[AssetKey, Sequence[AssetKey]] = {}
        self._faults: dict[AssetKey, str] = {}

    def get_asset_spec(self, data: MalloyTranslatorData) -> AssetSpec:
        specs = [(owner, self._spec(owner, data)) for owner in self._owners(data.file_path)]
        if len(specs) > 1:
            # Copies of a project, such as one for each region, pair up by their translation.
            mine = self._spec(self._component, data).key
            specs = [each for each in specs if each[1].key == mine] or specs
        owner, spec = specs[0]
        self._upstream[spec.key] = data.deps
        several = "but several select its file. Translate keys here as one of them does."
        if fault := several if len(specs) > 1 else self._disagreement(owner, data):
            self._faults[spec.key] = (
                f'{data.file_path}:{data.query_info.line}: "{data.query_info.name}" is needed here '
                f"and belongs to another MalloyProjectComponent, {fault}"
            )
        return spec

    get_source_asset_spec = get_notebook_asset_spec = get_asset_spec

    def get_table_name(self, data: MalloyTranslatorData) -> str:
        return self._owners(data.file_path)[0].get_table_name(data)

    def get_upstream_asset_key(self, data: MalloyTableData) -> AssetKey:
        return self._component.get_upstream_asset_key(data)

    def require_agreement(self, needed: Iterable[AssetKey]) -> None:
        """Refuse to build on an asset that its own component does not make as we suppose."""
        for key in in_order(needed, lambda key: self._upstream.get(key, ())):
            if key in self._faults:
                raise ConfigError(self._faults[key])

    def _spec(self, owner: Component, data: MalloyTranslatorData) -> AssetSpec:
        if owner is not self._component:
            # A key starts with the file's path from the `path` of its own component.
            here, there = (
                file_prefix(data.file_path.relative_to(scope.root).as_posix())
                for scope in (self._scope, _scope(owner))
            )
            data = replace(
                data, key=AssetKey(asset_key([*there[:-1], *data.key.path[len(here) - 1 :]]))
            )
        spec = owner.get_asset_spec(data)
        # `key: "{{ name }}"` would else put the usual `source: orders` upstream of itself.
        if _kind(data) == "source" and spec.key in data.deps:
            upstream = [tuple(dep.path) for dep in data.deps]
            return spec.replace_attributes(key=AssetKey(source_key(tuple(spec.key.path), upstream)))
        return spec

    def _find_owners(self, file: Path) -> Sequence[Component]:
        if _selects(self._scope, file):
            return [self._component]
        others = [each for each in self._everyone() if _selects(_scope(each), file)]
        return others or [self._component]

    def _disagreement(self, owner: Component, data: MalloyTranslatorData) -> str | None:
        me, kind = self._component, _kind(data)
        if owner is me:
            return None
        if kind == "source" and not owner.include_sources:
            return "which makes no asset of it. Give both the same `include_sources`."
        if kind not in ("table", "view"):
            return None
        if not owner.builds_tables:
            return "which stores no table for it. Give both a `connection`."
        schema = str((data.metadata or {})["dagster/table_name"]).rpartition(".")[0]
        is_tagged = schema != (me.target_schema or "")
        if is_tagged or owner.target_schema == me.target_schema:
            return None
        return (
            "which has another `target_schema`. Give both the same, or name the schema in that "
            "file with ##(dagster) schema=NAME."
        )


def _scope(component: Component) -> Scope:
    return Scope.of(component.path, component.select, component.exclude)


def _selects(scope: Scope, file: Path) -> bool:
    return scope.root in file.parents and scope.selects(file.relative_to(scope.root).as_posix())
