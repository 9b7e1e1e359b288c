"""dbt's metrics, as measures of the source that they aggregate."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from msgspec.structs import replace
from sqlglot import exp

from dagster_malloy.dbt_import.project import Note, Topic
from dagster_malloy.dbt_import.semantics import expressions, filters
from dagster_malloy.dbt_import.semantics.aggregates import aggregate
from dagster_malloy.dbt_import.semantics.operators import quotient, unless_zero
from dagster_malloy.dbt_import.semantics.sources import Definition, Source
from dagster_malloy.dbt_import.semantics.specs import (
    Input,
    Measure,
    Metric,
    SemanticModel,
    templates,
)
from dagster_malloy.dbt_import.semantics.values import UntranslatableError, Value, attempt
from malloy_core.errors import ConfigError

_OTHER_TYPES = {
    "cumulative": "A cumulative metric reads other periods than its own, and a measure cannot. "
    "In a query, use `calculate:` with `sum_cumulative` or `sum_moving`.",
    "conversion": "A conversion metric pairs events over time, and a measure cannot.",
}


@dataclass(frozen=True)
class Placed:
    """A metric, and the semantic model that has all its rows."""

    metric: Metric
    model: SemanticModel
    measure: Measure | None = None
    """What it aggregates, if it is a simple metric."""


def place(
    metrics: Sequence[Metric], models: Sequence[SemanticModel], notes: list[Note]
) -> dict[str, list[Placed]]:
    """Return the metrics of each semantic model, each after those that it reads."""
    by_name = {metric.name: metric for metric in metrics}
    measures = {measure.name: (model, measure) for model in models for measure in model.measures}
    named_models = {model.name: model for model in models}
    placed: dict[str, Placed] = {}
    by_model = defaultdict(list)
    reads = {metric.name: [input.name for input in metric.inputs] for metric in metrics}
    try:
        order = [name for name in TopologicalSorter(reads).static_order() if name in by_name]
    except CycleError as error:
        raise ConfigError(f"dbt's metrics read each other: {', '.join(error.args[1])}.") from None
    for name in order:
        metric = by_name[name]
        with attempt(notes, name):
            if metric.type == "simple":
                placed[name] = Placed(metric, *_measure_of(metric, measures, named_models))
            else:
                placed[name] = Placed(metric, _model_of(metric, placed))
            by_model[placed[name].model.name].append(placed[name])
    return by_model


def _measure_of(
    metric: Metric,
    measures: Mapping[str, tuple[SemanticModel, Measure]],
    models: Mapping[str, SemanticModel],
) -> tuple[SemanticModel, Measure]:
    params = metric.type_params
    if params.measure and params.measure.name in measures:
        return measures[params.measure.name]
    if (own := params.metric_aggregation_params) and own.semantic_model in models:
        measure = replace(own, name=metric.name, expr=own.expr or params.expr)
        return models[own.semantic_model], measure
    raise UntranslatableError("Its semantic model was not translated.")


def _model_of(metric: Metric, placed: Mapping[str, Placed]) -> SemanticModel:
    if metric.type not in ("ratio", "derived") or not metric.inputs:
        unknown = f"Metrics of the type `{metric.type}` are not known."
        raise UntranslatableError(_OTHER_TYPES.get(metric.type, unknown))
    for input in metric.inputs:
        if input.offset_window or input.offset_to_grain:
            raise UntranslatableError(
                "An offset reads another period, and a measure cannot. In a query, use "
                "`calculate:` with `lag`."
            )
        if input.name not in placed:
            raise _lacking(input)
    models = {placed[input.name].model.name for input in metric.inputs}
    if len(models) > 1:
        raise UntranslatableError(
            f"It combines metrics of {' and '.join(f'`{name}`' for name in sorted(models))}. A "
            "measure across their join would leave out the rows that have no match."
        )
    return placed[metric.inputs[0].name].model


def _lacking(input: Input) -> UntranslatableError:
    return UntranslatableError(f"It reads `{input.name}`, which was not translated.")


def spare_measures(model: SemanticModel, placed: Sequence[Placed]) -> list[Measure]:
    """Return the measures that no metric gives as they are."""
    given = {
        each.measure.name
        for each in placed
        if each.measure and not templates(each.metric.filter, _input_of(each.metric).filter)
    }
    return [measure for measure in model.measures if measure.name not in given]


def _input_of(metric: Metric) -> Input:
    params = metric.type_params
    return params.measure or Input(
        metric.name,
        fill_nulls_with=params.fill_nulls_with,
        join_to_timespine=params.join_to_timespine,
    )


class Measures:
    """Adds a semantic model's metrics and measures to its source, under their own names."""

    def __init__(self, source: Source, placed: Sequence[Placed]) -> None:
        self._source, self._model = source, source.model
        self._placed = {each.metric.name: each for each in placed}
        self._fields: dict[tuple[str, tuple[str, ...]], Value] = {}
        """By metric, and by the filters that its reader adds."""

    def add(self, notes: list[Note]) -> None:
        source = self._source
        for name, each in self._placed.items():
            with attempt(notes, name):
                value = self._value(each, (), bool(each.metric.time_granularity))
                source.measures[name] = Definition(value.text, each.metric)
                self._fields[name, ()] = value.named(name)
                if _input_of(each.metric).join_to_timespine:
                    why = (
                        "It is not joined to the time spine, so a period with no rows is left out."
                    )
                    notes.append(Note(Topic.DIFFERENT, name, why))
                is_quotient = each.metric.type == "derived" and " / " in value.text
                if source.dialect == "trino" and (is_quotient or ".avg()" in value.text):
                    why = "A quotient or an average of decimals is not rounded to their places."
                    notes.append(Note(Topic.DIFFERENT, name, why))
        for measure in spare_measures(self._model, list(self._placed.values())):
            with attempt(notes, f"{self._model.name}.{measure.name}"):
                value, name = aggregate(source, measure, (), None), measure.name
                name = source.names.take(f"{name}_unfiltered") if name in self._placed else name
                source.measures[name] = Definition(value.text, measure)

    def _value(self, placed: Placed, outer: tuple[str, ...], needs_grain: bool) -> Value:
        source, metric = self._source, placed.metric
        where = (*outer, *templates(metric.filter))
        if placed.measure:
            input, time = _input_of(metric), self._model.time_of(placed.measure)
            conditions = [
                filters.condition(source, template, time, needs_grain=needs_grain)
                for template in (*where, *templates(input.filter))
            ]
            return aggregate(source, placed.measure, conditions, input.fill_nulls_with)
        inputs = [self._input(metric, input, where, needs_grain) for input in metric.inputs]
        if metric.type == "ratio":
            if [value.type for value in inputs] != ["number", "number"]:
                raise UntranslatableError("It is not a ratio of two numbers.")
            return quotient(inputs[0], unless_zero(inputs[1]), source.dialect)
        names = [(input.alias or input.name).lower() for input in metric.inputs]

        def resolve(column: exp.Column) -> Value:
            if column.table or column.name.lower() not in names:
                raise UntranslatableError(
                    "Its `expr` names something that is not among its metrics."
                )
            return inputs[names.index(column.name.lower())]

        return expressions.of_metrics(metric.type_params.expr or "", source.dialect, resolve)

    def _input(
        self, reader: Metric, input: Input, outer: tuple[str, ...], needs_grain: bool
    ) -> Value:
        """Return the measure for an input. One with further filters is added for its reader."""
        if (input.name, ()) not in self._fields:
            raise _lacking(input)
        key = (input.name, (*outer, *templates(input.filter)))
        if key not in self._fields:
            value = self._value(self._placed[input.name], key[1], needs_grain)
            name = self._source.names.take(f"{reader.name}_{input.alias or input.name}")
            self._source.measures[name] = Definition(value.text)
            self._fields[key] = value.named(name)
        return self._fields[key]
