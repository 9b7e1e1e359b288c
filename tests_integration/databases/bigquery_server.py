# /// script
# requires-python = ">=3.11"
# dependencies = ["bqemulator==1.4.0", "duckdb==2.0.1", "numpy", "zetasql==0.1.5"]
#
# [tool.uv]
# exclude-newer = "2027-01-01T00:00:00Z"
# ///
"""bqemulator on loopback, with what it lacks of BigQuery's documented behaviour.

Added here: a query's destination table, a session's temporary table, scripts of DDL, renaming,
patching a view, a patch's If-Match, the schema of a wildcard or an altered table, and what a table
keeps or loses when it is overwritten: its layout, expiry, IAM policy, policy tags and row policies.
ZetaSQL checks every statement, and computes some; see `bigquery_statements.py`.

It has an environment of its own because its sqlglot pin conflicts with fakesnow's.
`uv sync --script` on this file installs it.
"""

import asyncio
import fnmatch
import functools
import os
import re
import sys
import time
import traceback
import uuid
from collections import defaultdict

import duckdb
import pyarrow.parquet
import sqlglot
from fastapi import Request
from fastapi.responses import JSONResponse
from sqlglot import exp

port_out, sys.stdout = sys.stdout, sys.stderr  # The emulator logs to stdout as it is imported.

import bqemulator.server  # noqa: E402
from bqemulator.api import create_app  # noqa: E402
from bqemulator.api.routes import jobs, tables, upload  # noqa: E402
from bqemulator.catalog import ddl_sync  # noqa: E402
from bqemulator.config import Settings  # noqa: E402
from bqemulator.domain.errors import DomainError, InvalidQueryError, NotFoundError  # noqa: E402
from bqemulator.storage.engine import DuckDBEngine  # noqa: E402
from bqemulator.storage.sql_identifiers import quoted_table_ref  # noqa: E402

from tests_integration.databases.bigquery_statements import Job, error, split  # noqa: E402

SESSIONS = "_sessions"
NAME = r"((?:`[^`]+`|[\w.])+)"
LAYOUT = r"(?: PARTITION BY (?:\w+_TRUNC\()?`?(\w+)`?(?:, (\w+)\))?)?(?: CLUSTER BY ([\w`, ]+?)(?= OPTIONS| AS))?"
DDL = "(CREATE|DROP|ALTER) (OR REPLACE )?(TABLE|VIEW)|GRANT|REVOKE"
PROPERTIES = (
    *("timePartitioning", "clustering", "expirationTime", "requirePartitionFilter"),
    *("encryptionConfiguration", "resourceTags"),
)
emulated_job = jobs._handle_query_job
# What the emulator does not store, by the table's project, dataset and name.
properties, policy_tags, iam_policies = defaultdict(dict), defaultdict(dict), defaultdict(dict)
refusals = []  # Of the statements that the emulator ran all the same.


def place(name, project):
    return (project, *name.replace("`", "").split("."))[-3:]


def sql_name(table):
    return "`{1}`.`{2}`".format(*table)


def failed(job):
    return not isinstance(job, dict) and job.error_result


async def query_job(project, job_id, config, *, ctx, **options):
    query = dict(config["query"])
    sql = query["query"]
    names = ("destinationTable", "writeDisposition", "schemaUpdateOptions", *PROPERTIES)
    writing = {name: query.pop(name, None) for name in names}
    settings = {each["key"]: each["value"] for each in query.pop("connectionProperties", ())}
    if "session_id" in settings:
        sql = re.sub(r"\b_SESSION\.\w+", f"{SESSIONS}.s{settings['session_id']}", sql)

    async def emulate(text):
        asked = {**config, "query": {**query, "query": text}}
        return await emulated_job(project, job_id, asked, ctx=ctx, **options)

    checked = Job(sql, project, options["dry_run"], emulate, ctx)

    async def run(text):
        try:
            return await checked.run(text)
        except DomainError:
            raise
        except Exception as fault:  # Clients retry a 500 for minutes.
            raise InvalidQueryError(f"The stand-in failed: {traceback.format_exc()}") from fault

    async def perform(sql):
        if re.match(rf"(INSERT INTO|DELETE FROM|UPDATE) `\w+`\.`{SESSIONS}`", sql):
            return await run(error("Only a job in its session can write to a temporary table"))
        if writing["destinationTable"]:
            return await write(sql, writing, run, ctx)
        if query.get("createSession"):
            session = uuid.uuid4().hex
            await run(f"CREATE SCHEMA IF NOT EXISTS {SESSIONS}")
            job = await run(
                re.sub(r"TEMPORARY TABLE \w+", f"TABLE {SESSIONS}.s{session}", sql, count=1)
            )
            job.statistics["sessionInfo"] = {"sessionId": session}
            if checked.functions:  # The job of a script has no destination; its children do.
                job.configuration["query"].pop("destinationTable", None)
            return job
        if ended := re.fullmatch(r"CALL BQ.ABORT_SESSION\('(\w+)'\)", sql):
            return await run(f"DROP TABLE IF EXISTS {SESSIONS}.s{ended[1]}")
        return await (define(sql, project, run, ctx) if re.match(DDL, sql) else run(sql))

    for part in split(checked.sql) if re.match(DDL, checked.sql) else [checked.sql]:
        faults = checked.faults(part)
        if failed(job := await perform(part)):
            break
        refusals.extend(faults)
    return job


async def write(sql, options, run, ctx):
    """Run a query into a table that exists."""
    table = tuple(
        options["destinationTable"][part] for part in ("projectId", "datasetId", "tableId")
    )
    kept, name, rows = ctx.catalog.get_table(*table), sql_name(table), f"{SESSIONS}.written"
    for layout in ("timePartitioning", "clustering"):
        if options[layout] and options[layout] != properties[table].get(layout):
            return await run(error("Incompatible table partitioning specification"))
    await run(f"CREATE SCHEMA IF NOT EXISTS {SESSIONS}")
    if failed(job := await run(f"CREATE OR REPLACE TABLE {rows} AS {sql}")):
        return job
    old = {field.name: field for field in kept.schema_.fields}
    new = {f.name: f for f in ctx.catalog.get_table(table[0], SESSIONS, "written").schema_.fields}
    if options["writeDisposition"] == "WRITE_TRUNCATE":
        lose_policies(table, ctx)
    elif any(column not in new or new[column].type != f.type for column, f in old.items()) or (
        len(new) > len(old) and "ALLOW_FIELD_ADDITION" not in (options["schemaUpdateOptions"] or ())
    ):
        return await run(error("Invalid schema update"))
    else:
        new = old | {column: field for column, field in new.items() if column not in old}
    listed = ", ".join(f"`{column}`" for column in new)
    job = await run(f"CREATE OR REPLACE TABLE {name} AS SELECT {listed} FROM {rows}")
    schema = changed(kept.schema_, fields=tuple(new.values()))
    ctx.catalog.update_table(changed(kept, schema_=schema))
    return job


async def define(sql, project, run, ctx):
    """Run one statement of DDL."""
    if grant := re.fullmatch(rf"(GRANT|REVOKE) `(.*?)` ON \w+ {NAME} (?:TO|FROM) '(.*)'", sql):
        policy = iam_policies[place(grant[3], project)]
        roles = {binding["role"]: set(binding["members"]) for binding in policy.get("bindings", ())}
        members = roles.setdefault(grant[2], set())
        (members.update if grant[1] == "GRANT" else members.difference_update)(
            member.removeprefix("specialGroup:") for member in grant[4].split("', '")
        )
        policy["bindings"] = [{"role": r, "members": sorted(m)} for r, m in roles.items() if m]
        return await run("SELECT 1")
    found = re.match(rf"(\w+) (?:OR REPLACE )?(\w+) (IF (?:NOT )?EXISTS )?{NAME}{LAYOUT}", sql)
    verb, kind, _, name, partition_column, grain, clustering = found.groups()
    table = place(name, project)
    kept = ctx.catalog.get_table(*table)
    if renamed := re.fullmatch(f"ALTER TABLE {NAME} RENAME TO {NAME}", sql):
        new = (*table[:2], renamed[2].strip("`"))
        if failed(job := await run(f"CREATE TABLE {sql_name(new)} AS SELECT * FROM {name}")):
            return job
        ctx.catalog.update_table(changed(kept, table_id=new[2]))
        for held in (properties, policy_tags, iam_policies):
            held[new] = held.pop(table, {})
        return await run(f"DROP TABLE {name}")
    sql = sql[: found.end(4)] + sql[found.end() :]
    if clone := re.match(rf"(CREATE TABLE \S+) CLONE {NAME}( OPTIONS .*)", sql, re.DOTALL):
        sql = f"{clone[1]}{clone[3]} AS SELECT * FROM {clone[2]}"
    if failed(job := await run(sql)):
        return job
    if verb == "ALTER":
        ddl_sync.sync_created_table(f"CREATE TABLE {sql_name(table)} AS SELECT 1", project, ctx)
        old = {field.name: field for field in kept.schema_.fields}
        for column, type_ in re.findall(r"COLUMN `(\w+)` SET DATA TYPE (\w+)", sql):
            old[column] = changed(old[column], type=type_)
        fields = tuple(old.get(f.name, f) for f in ctx.catalog.get_table(*table).schema_.fields)
        ctx.catalog.update_table(changed(kept, schema_=changed(kept.schema_, fields=fields)))
        return job
    lose_policies(table, ctx)
    iam_policies.pop(table, None)
    properties[table] = dict(properties[place(clone[2], project)]) if clone else {}
    if partition_column:
        properties[table]["timePartitioning"] = {"type": grain or "DAY", "field": partition_column}
    if clustering:
        properties[table]["clustering"] = {"fields": clustering.replace("`", "").split(", ")}
    if lifetime := ctx.catalog.get_dataset(*table[:2]).default_table_expiration_ms:
        properties[table]["expirationTime"] = str(int(time.time() * 1000) + int(lifetime))
    if (verb, kind) == ("CREATE", "VIEW"):
        option = sqlglot.parse_one(sql, "bigquery").find(exp.Property)
        view = ctx.catalog.get_table(*table)
        ctx.catalog.update_table(changed(view, description=option and option.text("value")))
    return job


async def load_job(project, job_id, config, ctx):
    """Append a Parquet file to a session's temporary table."""
    load = config["load"]
    assert load["destinationTable"]["datasetId"] == "_SESSION"
    table = quoted_table_ref(project, SESSIONS, f"s{load['connectionProperties'][0]['value']}")
    rows = pyarrow.parquet.read_table(load["sourceUris"][0].removeprefix("file://"))
    # All requests share this connection, and `register` fails if one has left a result unread.
    ctx.engine.connection.execute("SELECT 1").fetchall()
    ctx.engine.connection.register("loaded", rows)
    ctx.engine.execute(f"INSERT INTO {table} BY NAME FROM loaded")
    job = await jobs.execute_query_job(project, job_id, "SELECT 1", None, ctx)
    return changed(job, job_type="LOAD", configuration=config)


def lose_policies(table, ctx):
    policy_tags.pop(table, None)
    for policy in ctx.catalog.list_row_access_policies(*table):
        ctx.catalog.delete_row_access_policy(*table, policy.policy_id)


def changed(table, **fields):
    return table.model_copy(update=fields)


def etag(table, ctx):
    """The emulator's own ETag does not follow the changes that are made here."""
    return str(hash(repr((ctx.catalog.get_table(*table), properties[table]))))


async def patch_table(project_id, dataset_id, table_id, request, ctx):
    table, body = (project_id, dataset_id, table_id), await request.json()
    wanted = request.headers.get("If-Match")
    if wanted and wanted != etag(table, ctx):
        fault = {"code": 412, "message": "Precondition check failed."}
        return JSONResponse({"error": fault}, status_code=412)
    if clustering := body.get("clustering"):
        names = {field.name for field in ctx.catalog.get_table(*table).schema_.fields}
        if not names.issuperset(clustering["fields"]):
            raise InvalidQueryError("The field specified for clustering cannot be found")
    if view := body.get("view"):
        kept = ctx.catalog.get_table(*table)
        sql = f"CREATE OR REPLACE VIEW {sql_name(table)} AS {view['query']}"
        await jobs.execute_query_job(project_id, uuid.uuid4().hex, sql, None, ctx)
        body.setdefault("description", kept.description)
    properties[table] |= {name: body.pop(name) for name in PROPERTIES if name in body}
    for field in body.get("schema", {}).get("fields", ()):
        policy_tags[table][field["name"]] = field.get("policyTags")
    await tables.patch_table(*table, request, ctx)
    return await get_table(*table, ctx)


async def get_table(project_id, dataset_id, table_id, ctx):
    names = [table.table_id for table in ctx.catalog.list_tables(project_id, dataset_id)]
    matching = fnmatch.filter(names, table_id) if table_id.endswith("*") else []
    table = project_id, dataset_id, max(matching, default=table_id)
    body = tables.get_table(*table, ctx) | {"etag": etag(table, ctx)}
    if body["type"] == "TABLE":
        try:
            body["numRows"] = str(ddl_sync._introspect_num_rows(*table, ctx))
        except duckdb.CatalogException as error:
            # Its catalog can list a table that its DuckDB lacks. Clients retry a 500 for minutes.
            raise NotFoundError(f"Not found: Table {'.'.join(table)}") from error
    else:
        body["view"] = {"query": ctx.catalog.get_table(*table).view_query}
    for field in body.get("schema", {}).get("fields", ()):
        if tags := policy_tags[table].get(field["name"]):
            field["policyTags"] = tags
    return body | {name: value for name, value in properties[table].items() if value}


async def iam(project: str, dataset: str, table: str, method: str, request: Request):
    body = await request.json()
    if method == "testIamPermissions":
        return body
    if method == "setIamPolicy":
        iam_policies[project, dataset, table] = body["policy"]
    return iam_policies[project, dataset, table]


async def take_refusals():
    taken, refusals[:] = list(refusals), []
    return taken


def in_turn(context):
    """Serve one request at a time. All share one DuckDB connection, and so one transaction."""
    app, turn = create_app(context), asyncio.Lock()

    async def serve(scope, receive, send):
        async with turn:
            await app(scope, receive, send)

    return serve


async def main():
    # No setting stops it from downloading DuckDB's spatial extension, which only GEOGRAPHY needs.
    offline = {"enable_external_access": False, "autoinstall_known_extensions": False}
    duckdb.connect = functools.partial(duckdb.connect, config=offline)
    DuckDBEngine._load_spatial = lambda self: None
    bqemulator.server.create_app = in_turn
    jobs._handle_query_job = query_job
    upload.execute_load_job = load_job
    upload._is_permitted_media_type = bool  # The client sends */*.
    ours = {tables.patch_table: patch_table, tables.get_table: get_table}
    for route in list(tables.router.routes):
        if endpoint := ours.get(route.endpoint):
            route.endpoint = route.dependant.call = functools.wraps(route.endpoint)(endpoint)
    tables.router.post("/projects/{project}/datasets/{dataset}/tables/{table}:{method}")(iam)
    tables.router.post("/refusals")(take_refusals)
    server = bqemulator.server.EmulatorServer(
        Settings(rest_port=0, grpc_port=0, enable_format_extensions=False, log_level="error")
    )
    await server.start()
    print("port", server.rest_port, file=port_out, flush=True)
    await asyncio.to_thread(sys.stdin.read)
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(main())
