"""dbt's semantic models, metrics and saved queries, as its manifest has them."""

from collections.abc import Mapping
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct

from dagster_malloy.dbt_import.manifest import Config, DependsOn
from malloy_core.errors import ConfigError


class Entry(Struct, frozen=True, kw_only=True):
    """Anything that has a name and may be described."""

    name: str
    description: str | None = None
    label: str | None = None


class WhereFilter(Struct, frozen=True):
    where_sql_template: str


class Filter(Struct, frozen=True):
    where_filters: list[WhereFilter] = []


def templates(*filters: Filter | None) -> tuple[str, ...]:
    """Return the conditions of some filters, all of which must hold."""
    return tuple(part.where_sql_template for f in filters if f for part in f.where_filters)


class Entity(Entry, frozen=True):
    type: str
    expr: str | None = None


class TimeParams(Struct, frozen=True):
    time_granularity: str = "day"
    validity_params: dict[str, bool] | None = None


class Dimension(Entry, frozen=True):
    type: str
    expr: str | None = None
    is_partition: bool = False
    type_params: TimeParams | None = None

    @property
    def time(self) -> TimeParams:
        return self.type_params or TimeParams()


class Measure(Entry, frozen=True):
    agg: str
    expr: str | int | bool | None = None
    agg_time_dimension: str | None = None
    non_additive_dimension: Entry | None = None


class Defaults(Struct, frozen=True):
    agg_time_dimension: str | None = None


class SemanticModel(Entry, frozen=True):
    depends_on: DependsOn = DependsOn()
    defaults: Defaults | None = None
    primary_entity: str | None = None
    entities: list[Entity] = []
    dimensions: list[Dimension] = []
    measures: list[Measure] = []

    @property
    def keeps_versions(self) -> bool:
        """Whether an entity has a row for each period in which it was valid."""
        return any(dimension.time.validity_params for dimension in self.dimensions)

    def time_of(self, measure: Measure) -> str | None:
        """Return the dimension that `metric_time` stands for."""
        return measure.agg_time_dimension or (self.defaults or Defaults()).agg_time_dimension


class Input(Struct, frozen=True):
    """A measure or a metric, as a metric reads it."""

    name: str
    filter: Filter | None = None
    alias: str | None = None
    fill_nulls_with: int | None = None
    join_to_timespine: bool = False
    offset_window: object = None
    offset_to_grain: str | None = None


class Aggregation(Measure, frozen=True, kw_only=True):
    """What a simple metric has in place of a measure, from dbt 1.11 on."""

    semantic_model: str
    name: str = ""


class MetricParams(Struct, frozen=True):
    measure: Input | None = None
    metric_aggregation_params: Aggregation | None = None
    fill_nulls_with: int | None = None
    join_to_timespine: bool = False
    numerator: Input | None = None
    denominator: Input | None = None
    expr: str | None = None
    metrics: list[Input] | None = None


class Metric(Entry, frozen=True):
    type: str
    type_params: MetricParams
    filter: Filter | None = None
    time_granularity: str | None = None

    @property
    def inputs(self) -> list[Input]:
        """The metrics that it is computed from."""
        params = self.type_params
        pair = [part for part in (params.numerator, params.denominator) if part]
        return pair if self.type == "ratio" else params.metrics or []


class QueryParams(Struct, frozen=True):
    metrics: list[str]
    group_by: list[str] = []
    where: Filter | None = None
    order_by: list[str] = []
    limit: int | None = None


class SavedQuery(Entry, frozen=True):
    query_params: QueryParams
    exports: list[Entry] = []


class _Switch(Struct):
    config: Config = Config()


_E = TypeVar("_E", bound=Entry)


def decoded(entries: Mapping[str, Raw], kind: type[_E]) -> list[_E]:
    """Return the enabled entries of a section of the manifest, in an order that does not vary."""
    found = []
    for id, raw in sorted(entries.items()):
        try:
            if msgspec.json.decode(raw, type=_Switch).config.enabled is not False:
                found.append(msgspec.json.decode(raw, type=kind))
        except msgspec.ValidationError as error:
            raise ConfigError(f"{id} does not fit the schema of a manifest: {error}.") from None
    return found
