"""`pyproject.toml` and `definitions.py`, which make the models a project that runs."""

import json
import re
from collections import Counter
from collections.abc import Mapping

from dagster_malloy.dbt_import.asset_keys import dbt_key, shares_graph
from dagster_malloy.dbt_import.destination import Destination
from dagster_malloy.dbt_import.project import DbtProject
from dagster_malloy.engine.graph.keys import plain_name
from dagster_malloy.installation import dependencies
from malloy_core.project.table_names import parse_table_name

_PYPROJECT = """\
[project]
name = {name}
version = "0.1.0"
requires-python = ">=3.10"
{dependencies}

[tool.dagster-malloy]
{settings}
# As in `dbt build`, a failed check stops what is downstream.
blocking_checks = true
{sources}
[tool.dagster]
module_name = "definitions"
"""

_NO_SOURCES = """\
# The assets are the tables, as in dbt. A Malloy source's checks belong to the table that it reads.
include_sources = false
"""

_DEFINITIONS = '''\
"""The models as Dagster assets. Their settings are in pyproject.toml."""

from pathlib import Path

import dagster as dg

from dagster_malloy import {imports}
{translator}
assets = load_malloy_assets(Path(__file__).parent / "models"{argument})
defs = dg.Definitions(assets=[assets], resources={{"malloy": MalloyResource()}})
'''

_TRANSLATOR = '''
# The asset keys that dagster-dbt gives: by model, and by the table that a model reads.
MODEL_KEYS = {models}
TABLE_KEYS = {tables}


class DbtKeys(MalloyTranslator):
    """Makes one graph of these models and those that dagster-dbt builds."""

    def get_asset_key(self, data):
        return dg.AssetKey(MODEL_KEYS.get(data.query_info.name, data.key.path))

    def get_upstream_asset_key(self, data):
        key = TABLE_KEYS.get(".".join(data.parts).lower())
        return dg.AssetKey(key) if key else super().get_upstream_asset_key(data)

'''


def packaging(
    project: DbtProject, destination: Destination, schema: str | None
) -> dict[str, str | bytes]:
    """Return pyproject.toml, and any wheels that it names."""
    metadata = project.manifest.metadata
    name = re.sub(r"[^A-Za-z0-9]+", "-", metadata.project_name or "").strip("-") or "models"
    extra = "" if metadata.adapter_type == "duckdb" else metadata.adapter_type
    needs = dependencies(extra or "", "dagster-webserver")
    settings = {"models": "models", **destination.keys, "target_schema": schema}
    text = _PYPROJECT.format(
        name=_text(name),
        sources=_NO_SOURCES * any(table.is_ours for table in project.tables.values()),
        dependencies=needs.toml,
        settings="\n".join(f"{key} = {_text(value)}" for key, value in settings.items() if value),
    )
    return {"pyproject.toml": text, **needs.wheels}


def definitions(project: DbtProject) -> str:
    if not shares_graph(project):
        imports = "MalloyResource, load_malloy_assets"
        return _DEFINITIONS.format(imports=imports, translator="", argument="")
    stored = [table for table in project.tables.values() if table.path]
    models = {table.name: dbt_key(table.node) for table in stored if table.is_ours}
    # Models of two packages may have one key. Then ours keep the keys of their files.
    uses = Counter(tuple(dbt_key(table.node)) for table in stored if table.is_ours or table.kept)
    models = {name: key for name, key in models.items() if uses[tuple(key)] == 1}
    # Where a source is the table of a model or seed, the one that is built wins.
    others = sorted((t for t in stored if not t.is_ours), key=lambda table: bool(table.kept))
    tables = {".".join(parse_table_name(t.path).parts).lower(): dbt_key(t.node) for t in others}
    # By default a seed's file has the key that the seed now has.
    seeds = (t.name for t in stored if t.is_ours and t.node.resource_type == "seed")
    tables |= {name.lower(): ["seed_files", plain_name(name)] for name in seeds}
    return _DEFINITIONS.format(
        imports="MalloyResource, MalloyTranslator, load_malloy_assets",
        translator=_TRANSLATOR.format(models=_mapping(models), tables=_mapping(tables)),
        argument=", translator=DbtKeys()",
    )


def _mapping(keys: Mapping[str, list[str]]) -> str:
    lines = "".join(f"    {_text(name)}: {_text(keys[name])},\n" for name in sorted(keys))
    return f"{{\n{lines}}}" if keys else "{}"


def _text(value: object) -> str:
    """JSON's texts and lists are valid in TOML and in Python."""
    return json.dumps(value, ensure_ascii=False)
