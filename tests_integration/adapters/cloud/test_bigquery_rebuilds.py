"""A rebuild on BigQuery keeps the table and all that protects it, and bills no more than it must."""

from dataclasses import replace
from datetime import date, datetime, timedelta, timezone

import pytest
from dagster_gcp import BigQueryResource
from google.api_core.exceptions import Forbidden
from google.cloud import bigquery

from dagster_malloy_warehouses.adapter import MergeKey
from dagster_malloy_warehouses.build.partition_filter import PartitionFilter, Window
from dagster_malloy_warehouses.build.pipeline import Build
from dagster_malloy_warehouses.build.strategies import Incremental, Partitions, Snapshot
from malloy_core.compile.types import Column
from malloy_core.errors import DatabaseError
from tests_integration.adapters.queries import build_of, keys, publish, query, stored

pytestmark = pytest.mark.databases("bigquery")
OLD, NEW = ("north", 1), ("north", 2)
TAGS = {"names": ["projects/p/locations/us/taxonomies/1/policyTags/2"]}
READERS = [{"role": "roles/bigquery.dataViewer", "members": {"group:bi@example.com"}}]
DAY = date(2024, 1, 1)


def table_of(database):
    return database.client.get_table(database.table("t"))


def protect(database, how):
    if how == "rows":
        database.sql(
            f"CREATE ROW ACCESS POLICY p ON {database.table('t')}"
            " GRANT TO ('allUsers') FILTER USING (TRUE)"
        )
        return
    table = table_of(database)
    table.schema = [{**table.schema[0].to_api_repr(), "policyTags": TAGS}, *table.schema[1:]]
    database.client.update_table(table, ["schema"])


def is_protected(database):
    table = table_of(database)
    listed = database.client._connection.api_request("GET", f"{table.path}/rowAccessPolicies")
    return bool(listed.get("rowAccessPolicies") or any(f.policy_tags for f in table.schema))


def days(start=DAY, count=1):
    start = datetime(start.year, start.month, start.day, tzinfo=timezone.utc)
    return Partitions(PartitionFilter(((Window("day", start, start + timedelta(count)),),)))


def partitioning(database):
    found = table_of(database).time_partitioning
    return found and (found.field, found.type_)


@pytest.mark.parametrize("how", ["tag", "rows"])
@pytest.mark.parametrize(("names", "row"), [("n k", NEW[::-1]), ("m k n", (0, *NEW))])
def test_a_rebuild_that_adds_or_reorders_columns_keeps_the_policies(database, how, names, row):
    adapter = database.adapter()
    publish(adapter, build_of(database, "k n", OLD))
    protect(database, how)
    publish(adapter, build_of(database, names, row))
    assert (stored(database, names=names), is_protected(database)) == ([row], True)


@pytest.mark.parametrize("how", ["tag", "rows"])
@pytest.mark.parametrize(
    ("kind", "names", "row", "cause"),
    [
        ("table", "renamed n", NEW, '"k" was dropped'),
        ("table", "k n", ("north", "two"), '"n" changed from INT64'),
        ("view", "k n", NEW, "becomes a view"),
    ],
)
def test_a_build_that_would_lose_a_policy_is_refused(database, how, kind, names, row, cause):
    adapter = database.adapter()
    publish(adapter, build_of(database, "k n", OLD))
    protect(database, how)
    with pytest.raises(DatabaseError, match=f"{cause}.* would lose"):
        publish(adapter, build_of(database, names, row, kind=kind))
    assert (stored(database), is_protected(database)) == ([OLD], True)


@pytest.mark.parametrize("applied", [True, False])
def test_an_account_that_may_not_list_row_policies_asks_a_job(database, monkeypatch, applied):
    adapter, request = database.adapter(), bigquery.Client._call_api
    publish(adapter, build_of(database, "k n", OLD))

    def as_data_editor(self, retry, **options):
        if options["path"].endswith("/rowAccessPolicies"):
            raise Forbidden("Permission bigquery.rowAccessPolicies.list denied")
        reply = request(self, retry, **options)
        if "statistics" in (reply or ()):
            reply["statistics"]["rowLevelSecurityStatistics"] = {"rowLevelSecurityApplied": applied}
        return reply

    monkeypatch.setattr(bigquery.Client, "_call_api", as_data_editor)
    if applied:
        with pytest.raises(DatabaseError, match="row access policy"):
            publish(adapter, build_of(database, "n", (2,)))
    else:
        publish(adapter, build_of(database, "n", (2,)))
    assert stored(database) == [OLD if applied else (2,)]


@pytest.mark.parametrize("old", ["table", "view"])
@pytest.mark.parametrize("new", ["table", "view"])
def test_grants_survive_every_replacement(database, old, new):
    adapter, client = database.adapter(), database.client
    publish(adapter, build_of(database, "k n", OLD, kind=old))
    policy = client.get_iam_policy(table_of(database))
    policy.bindings = READERS
    client.set_iam_policy(table_of(database), policy)
    publish(adapter, build_of(database, "other", (2,), kind=new))
    assert client.get_iam_policy(table_of(database)).bindings == READERS
    assert (stored(database), database.relations()) == ([(2,)], {"t": new})


def test_time_partitions_are_native_and_keys_are_clustered(database):
    adapter = database.adapter()
    for day in (DAY, DAY + timedelta(1), DAY):
        publish(adapter, build_of(database, "day n", (day, 1), strategy=days(day)))
    assert (partitioning(database), len(stored(database))) == (("day", "DAY"), 2)
    publish(adapter, build_of(database, "k n", OLD, strategy=keys("k", "north"), full_refresh=True))
    assert (partitioning(database), table_of(database).clustering_fields) == (None, ["k"])


@pytest.mark.parametrize("protected", [False, True])
def test_a_full_refresh_moves_a_table_to_native_partitions_unless_it_has_policies(
    database, protected
):
    adapter = database.adapter()
    publish(adapter, build_of(database, "day n", (DAY, 1)))
    publish(adapter, build_of(database, "day n", (DAY, 2), strategy=days()))
    assert partitioning(database) is None
    if protected:
        protect(database, "tag")
    publish(adapter, build_of(database, "day n", (DAY, 3), strategy=days(), full_refresh=True))
    assert partitioning(database) == (None if protected else ("day", "DAY"))
    assert (stored(database), is_protected(database)) == ([(DAY, 3)], protected)
    assert database.relations() == {"t": "table"}


def test_more_days_than_a_job_may_write_are_partitioned_by_month(database):
    sql = "SELECT DATE_ADD(DATE '2024-01-01', INTERVAL n DAY) AS day FROM UNNEST(GENERATE_ARRAY(0, 4000)) n"
    build = Build(database.target("t"), query(sql), days(count=5000))
    assert publish(database.adapter(), build).row_count == 4001
    assert partitioning(database) == ("day", "MONTH")


def set_default(database, name):
    dataset = database.client.get_dataset(database.schema)
    setattr(dataset, name, 7 * 86_400_000)
    database.client.update_dataset(dataset, [name])


def test_old_partitions_do_not_get_the_datasets_partition_expiry(database):
    set_default(database, "default_partition_expiration_ms")
    built = publish(database.adapter(), build_of(database, "day n", (DAY, 1), strategy=days()))
    assert (partitioning(database), table_of(database).clustering_fields) == (None, ["day"])
    assert "expir" in built.notes[0]


@pytest.mark.parametrize("strategy", [None, keys("k", "north")], ids=["table", "partition"])
def test_a_build_renews_the_expiry_that_the_dataset_gave_its_table(database, strategy):
    set_default(database, "default_table_expiration_ms")
    adapter, now = database.adapter(), datetime.now(timezone.utc)
    publish(adapter, build_of(database, "k n", OLD, strategy=strategy))
    table = table_of(database)
    table.expires = now + timedelta(1)
    database.client.update_table(table, ["expires"])
    publish(adapter, build_of(database, "k n", NEW, strategy=strategy))
    assert table_of(database).expires > now + timedelta(6)


def test_counting_and_previewing_a_table_starts_no_job(database, jobs):
    adapter, rows = database.adapter(), [("b", 1), (None, 2), ("a", 1), ("c", 2)]
    build = build_of(database, "k n", *rows)
    publish(adapter, build)
    assert publish(adapter, build).row_count == 4
    ordered = query(build.query.sql, order_by=(("n", "desc"), ("k", "asc")))
    sample = adapter.sample_table(build.target, ordered, 3)
    assert ([row["k"] for row in sample.rows], sample.total) == (["c", None, "a"], 4)
    assert not [
        sql for sql, _ in jobs if adapter.relation(build.target) in sql.partition("FROM")[2]
    ]


def test_every_job_is_capped_by_maximum_bytes_billed(database, jobs):
    class Capped(BigQueryResource):
        maximum_bytes_billed: int

    database.resource = Capped(**database.server, maximum_bytes_billed=10**9)
    jobs.clear()
    for _ in range(2):
        publish(database.adapter(), build_of(database, "k n", OLD, strategy=keys("k", "north")))
    assert {c.maximum_bytes_billed for sql, c in jobs if "ABORT_SESSION" not in sql} == {10**9}


def test_a_table_stays_if_the_view_that_was_to_replace_it_is_refused(database, monkeypatch):
    adapter = database.adapter()
    publish(adapter, build_of(database, "k n", OLD))
    missing = f"SELECT * FROM {database.table('missing')}"
    monkeypatch.setattr(adapter, "_body", lambda spec: missing)
    with pytest.raises(DatabaseError):
        publish(adapter, build_of(database, "k n", NEW, kind="view"))
    assert (stored(database), database.relations()) == ([OLD], {"t": "table"})


@pytest.mark.parametrize(
    ("name", "value", "what"),
    [
        ("resource_tags", {"shop/class": "secret"}, "resource tags"),
        ("encryption_configuration", bigquery.EncryptionConfiguration("own"), "encryption key"),
    ],
)
def test_a_table_is_not_made_anew_without_its_tags_or_its_key(database, name, value, what):
    adapter = database.adapter()
    publish(adapter, build_of(database, "day n", (DAY, 1), strategy=days()))
    adapter.patch(database.target("t"), **{name: value})
    with pytest.raises(DatabaseError, match=f"would lose its {what}"):
        publish(adapter, build_of(database, "n", (2,), full_refresh=True))
    other = Partitions(PartitionFilter(((replace(days().filter.partitions[0][0], column="d"),),)))
    built = publish(
        adapter, build_of(database, "day d", (DAY, DAY), strategy=other, full_refresh=True)
    )
    assert what in built.notes[0]
    assert (getattr(table_of(database), name), stored(database)) == (value, [(DAY, DAY)])


def test_the_grants_of_a_role_are_copied_in_one_update(database):
    adapter, readers = database.adapter(), [f"user:{n}@example.com" for n in range(6)]
    publish(adapter, build_of(database, "k n", OLD, kind="view", grants={"select": readers}))
    assert publish(adapter, build_of(database, "k n", NEW)).ddl.count("GRANT") == 1
    [binding] = database.client.get_iam_policy(table_of(database)).bindings
    assert binding["members"] == {*readers}


@pytest.mark.parametrize("method", ["list_tables", "get_table"])
def test_a_listing_of_the_project_passes_over_what_the_account_may_not_read(
    database, monkeypatch, method
):
    adapter = database.adapter()
    publish(adapter, build_of(database, "k n", OLD))

    def forbidden(*args, **options):
        raise Forbidden("Access Denied")

    monkeypatch.setattr(adapter.connection, method, forbidden)
    assert adapter.relations(None, None) == []
    with pytest.raises(DatabaseError, match="Access Denied"):
        adapter.relations(None, [database.schema])


def test_a_key_of_bytes_that_may_be_null_is_not_cast_to_text(database):
    column = Column("k", "BYTES")  # The cast fails unless the bytes are UTF-8, as no hash is.
    key = MergeKey((column,), frozenset([column]))
    assert "AS STRING" not in database.adapter().same_key(key, ["a"], ["b"])


def test_a_snapshot_with_policy_tags_reads_its_versions_back_before_it_commits(database):
    adapter, strategy, read_back = database.adapter(), Snapshot(("n",)), []
    publish(adapter, build_of(database, "k n", OLD, strategy=strategy))
    for k in ("south", "west"):
        built = publish(adapter, build_of(database, "k n", (k, 1), strategy=strategy))
        read_back.append("EXCEPT DISTINCT" in built.ddl)
        protect(database, "tag")
    assert (read_back, len(stored(database))) == ([False, True], 3)


def test_a_full_refresh_of_an_incremental_table_does_not_query_its_old_rows(database, jobs):
    # Such a query fails on a table that requires a filter on its partitions.
    adapter = database.adapter()
    build = build_of(database, "day n", (DAY, 1), strategy=Incremental("day"), full_refresh=True)
    publish(adapter, build)
    assert publish(adapter, build).counts["replaced"] == 1
    assert not [sql for sql, _ in jobs if f"FROM {adapter.relation(build.target)}" in sql]
