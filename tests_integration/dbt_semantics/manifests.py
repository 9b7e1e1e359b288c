"""Small dbt manifests, with only what the Malloy sources are made from."""

import json

import msgspec

from dagster_malloy.dbt_import.manifest import Manifest
from dagster_malloy.dbt_import.project import DbtProject, Table
from dagster_malloy.dbt_import.semantics.translation import malloy_sources


def node(kind, name, **fields):
    place = {"package_name": "shop", "path": f"{name}.sql", "original_file_path": f"{name}.sql"}
    return (
        {"unique_id": f"{kind}.shop.{name}", "resource_type": kind, "name": name} | place | fields
    )


def model(name, **fields):
    return node("model", name, relation_name=f'"{name}"', **fields)


def data_test(kind, table, column, config=None, to=None, **arguments):
    namespace, _, kind = kind.rpartition(".")
    kwargs = {"column_name": column, **arguments}
    return node(
        "test",
        f"{kind}_{table}_{column}",
        attached_node=f"model.shop.{table}",
        test_metadata={"name": kind, "namespace": namespace or None, "kwargs": kwargs},
        depends_on={"nodes": [f"model.shop.{name}" for name in (to or table, table)]},
        config=config or {},
    )


def key(table, column="id"):
    return [data_test("unique", table, column), data_test("not_null", table, column)]


def relationship(table, column, to, field="id", **config):
    return data_test("relationships", table, column, config, to, field=field)


def semantic_model(name, entities, dimensions=(), measures=(), time=None, **fields):
    """`entities` has each one's type and `expr`."""
    return {
        "name": name,
        "depends_on": {"nodes": [f"model.shop.{name}"]},
        "defaults": {"agg_time_dimension": time},
        "entities": [{"name": n, "type": t, "expr": e} for n, (t, e) in entities.items()],
        "dimensions": list(dimensions),
        "measures": list(measures),
        **fields,
    }


def category(name, expr=None):
    return {"name": name, "type": "categorical", "expr": expr}


def time(name, expr=None, grain="day", **params):
    params = {"time_granularity": grain, **params}
    return {"name": name, "type": "time", "expr": expr, "type_params": params}


def measure(name, agg, expr=None, **fields):
    return {"name": name, "agg": agg, "expr": expr, **fields}


def where(template):
    return template and {"where_filters": [{"where_sql_template": template}]}


def metric(name, type, condition=None, **params):
    return {"name": name, "type": type, "filter": where(condition), "type_params": params}


def simple(name, measure=None, condition=None, **options):
    return metric(name, "simple", condition, measure={"name": measure or name, **options})


def derived(name, expr, *inputs):
    inputs = [{"name": each} if isinstance(each, str) else each for each in inputs]
    return metric(name, "derived", expr=expr, metrics=inputs)


def translate(kind, nodes, tables, **sections):
    """`tables` has each model's path and columns. Returns the files, and the notes by subject."""
    data = {"metadata": {"dbt_schema_version": "v12"}, "nodes": {n["unique_id"]: n for n in nodes}}
    data |= {name: {each["name"]: each for each in part} for name, part in sections.items()}
    manifest = msgspec.json.decode(json.dumps(data), type=Manifest)
    found = {
        each.unique_id: Table(each, each.name, path, "marts", columns)
        for each in manifest.of_type("model")
        for path, columns in [tables[each.name]]
    }
    output = malloy_sources(DbtProject(manifest, kind, found))
    return output.files, {note.subject: note.text for note in output.notes}


def save(files, folder):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text, encoding="utf-8")
