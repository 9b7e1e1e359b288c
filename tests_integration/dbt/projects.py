"""Writes what `dbt compile` would have left, for the tests that do without dbt."""

import json
import re

_JINJA = re.compile(r"(?s)\{% if is_incremental\(\) %\}.*?\{% endif %\}|\{\{ config.*?\}\}")
_REF = re.compile(r"""\{\{ (?:ref|source)\((?:'\w+', )?'(\w+)'\) \}\}""")
_SPELLINGS = {"snowflake": "{}", "bigquery": "`{}`"}


class Project:
    """A dbt project whose nodes are added in order, each after those that it reads."""

    def __init__(self, folder, adapter="duckdb", database="shop", schema="main"):
        self.folder, self.database, self.schema = folder / "dbt", database, schema
        self.nodes, self._spelling = {}, _SPELLINGS.get(adapter, '"{}"')
        self.metadata = {
            "dbt_schema_version": "https://schemas.getdbt.com/dbt/manifest/v12.json",
            "project_name": "shop",
            "adapter_type": adapter,
        }
        self.file("dbt_project.yml", "name: shop\n")

    def file(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(text.encode())

    def add(self, kind, name, sql="", config=None, **fields):
        """Add a node. Its compiled SQL is that of a full refresh."""
        config, extension = config or {}, "csv" if kind == "seed" else "sql"
        place = (self.database, fields.get("schema", self.schema), fields.get("alias", name))
        inputs = [self.nodes[each] for each in _REF.findall(sql)]
        compiled = _REF.sub(lambda ref: self.nodes[ref[1]]["relation_name"], _JINJA.sub("", sql))
        self.nodes[name] = {
            "unique_id": f"{kind}.shop.{name}",
            "resource_type": kind,
            "name": name,
            "package_name": "shop",
            "path": f"{name}.{extension}",
            "original_file_path": f"{kind}s/{name}.{extension}",
            **dict(zip(("database", "schema", "alias"), place, strict=True)),
            "relation_name": ".".join(map(self._spelling.format, place)),
            "config": {"materialized": "table" if kind == "model" else kind, **config},
            "raw_code": sql,
            "compiled_code": compiled,
            "depends_on": {"nodes": [each["unique_id"] for each in inputs]},
            **({"source_name": "raw"} if kind == "source" else {}),
            **fields,
        }

    def test(self, generic, model, column, sql, config=None, **arguments):
        """Add a use of a generic test."""
        kwargs = {"column_name": column, **arguments}
        self.add(
            "test",
            f"{generic}_{model}_{column}",
            sql.format(model=f"{{{{ ref('{model}') }}}}", **kwargs),
            config,
            test_metadata={"name": generic, "kwargs": kwargs},
            attached_node=self.nodes[model]["unique_id"],
            column_name=column,
        )

    def write(self, **sections):
        nodes = {node["unique_id"]: node for node in self.nodes.values()}
        sources = {id: nodes.pop(id) for id in list(nodes) if id.startswith("source.")}
        manifest = {"metadata": self.metadata, "nodes": nodes, "sources": sources, **sections}
        self.file("target/manifest.json", json.dumps(manifest))
        return self.folder
