"""The op's run config, and givens on their way through it: it holds only what YAML does."""

import os
from collections.abc import Mapping
from datetime import date
from decimal import Decimal
from typing import Any

from dagster import Config, EnvVar
from pydantic import Field

from dagster_malloy.descriptions import described
from malloy_core.errors import ConfigError


@described
class MalloyRunConfig(Config):
    """The run config of a Malloy op.

    Args:
        givens: Values for the models' givens. They override the resource's.
        full_refresh: Rebuild each partitioned or incremental table whole.
        since: Repair the tables from this time or numeric watermark on, such as 2024-01-17.
        discard_history: The snapshots that `since` may take versions from, or the tables with
            `merge_key` alone that a full refresh may rebuild, by name or asset key.
        adopt: Tables that we did not create but may replace: names, asset keys or globs of them.

    Example:
        config = MalloyRunConfig(givens={"REGION": "south"}, adopt=["marts.*"])
        dg.materialize([assets], run_config=dg.RunConfig(ops={assets.op.name: config}))
    """

    givens: dict[str, Any] = Field(default={})
    full_refresh: bool = False
    since: Any = None
    discard_history: list[str] = Field(default=[])
    adopt: list[str] = Field(default=[])

    def __init__(self, **settings: Any) -> None:
        for name in settings.keys() & {"givens", "since"}:
            settings[name] = as_config(settings[name])
        super().__init__(**settings)


def as_config(value: Any) -> Any:
    """Write dates and decimals as the text that Malloy takes for them."""
    if isinstance(value, Mapping):
        if nulls := [name for name, item in value.items() if item is None]:
            raise ConfigError(
                f'Dagster cannot hold None as the value of "{nulls[0]}". Leave it out, and give '
                "it the default null in the model."
            )
        return {name: as_config(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_config(item) for item in value]
    if isinstance(value, date):
        return value.isoformat()
    return str(value) if isinstance(value, Decimal) else value


def merged(*layers: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the givens of all layers, the later winning, with environment variables read."""
    givens = {name: value for layer in layers for name, value in (layer or {}).items()}
    for name, value in givens.items():
        # Dagster leaves an EnvVar in an untyped field as {"env": NAME}.
        if isinstance(value, EnvVar) or (isinstance(value, dict) and list(value) == ["env"]):
            variable = value.env_var_name if isinstance(value, EnvVar) else value["env"]
            if variable not in os.environ:
                raise ConfigError(f'The given "{name}" comes from {variable}, which is not set.')
            givens[name] = os.environ[variable]
    return givens
