import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from itertools import pairwise

import pytest

from dagster_malloy_warehouses.build.pipeline import Build, stage
from dagster_malloy_warehouses.build.strategies import (
    Incremental,
    OutdatedBuild,
    Snapshot,
    Table,
    View,
)
from malloy_core.errors import DatabaseError
from tests_integration.adapters.queries import build_of, publish, query, rows_sql, stored
from tests_integration.adapters.test_own_adapter import WithoutSessions, WithoutTransactionalDDL

PLAIN = Snapshot(("k",))


@pytest.fixture
def run(database):
    adapter = database.adapter()

    def run(*rows, names="k v", strategy=PLAIN, **options):
        """Build, and return the run's time."""
        built = publish(adapter, build_of(database, names, *rows, strategy=strategy, **options))
        return naive(built.mark.began)

    return run


def naive(value):
    if isinstance(value, datetime) and value.tzinfo:
        return value.astimezone(timezone.utc).replace(tzinfo=None)
    return value


def history(database, names="k v", period="valid_from valid_to", name="t"):
    return {tuple(map(naive, row)) for row in stored(database, name, f"{names} {period}")}


def test_versions_begin_and_end_as_rows_change_go_and_return(database, run):
    one = run(("same", 1), ("edit", 1), ("back", 1), ("null", 1), (None, 1))
    two = run(("same", 1), ("edit", 2), ("new", 1), ("null", None), (None, 2))
    three = run(("same", 1), ("edit", 2), ("back", 1), ("null", None))
    assert history(database) == {
        ("same", 1, one, None),
        *(("edit", 1, one, two), ("edit", 2, two, None)),
        *(("back", 1, one, two), ("back", 1, three, None)),
        ("new", 1, two, three),
        *(("null", 1, one, two), ("null", None, two, None)),
        *((None, 1, one, two), (None, 2, two, three)),
    }
    assert len(stored(database)) == 10


def test_ignored_columns_are_updated_in_place_on_the_current_version(database, run):
    options = {"names": "k v seen", "strategy": Snapshot(("k",), ("seen",), None, "since", "till")}
    one = run(("a", 1, 1), **options)
    two = run(("a", 2, 2), **options)
    run(("a", 2, 3), **options)
    assert history(database, "k v seen", "since till") == {
        ("a", 1, 1, one, two),
        ("a", 2, 3, two, None),
    }


def test_updated_at_gives_the_time_only_where_it_is_later(database, run):
    options = {"names": "k v u", "strategy": replace(PLAIN, updated_at="u")}
    jan, feb, future = datetime(2024, 1, 1), datetime(2024, 2, 1), datetime(2099, 1, 1)
    first = [("on", 1, jan), ("stale", 1, feb), ("ahead", 1, future), ("back", 1, jan)]
    run(*first, **options)
    rows = [("on", 2, feb), ("stale", 2, jan), ("ahead", 2, future)]
    two = run(*rows, **options)
    three = run(*rows, ("back", 1, feb), **options)
    later = future + timedelta(seconds=1)
    assert history(database) == {
        *(("on", 1, jan, feb), ("on", 2, feb, None)),
        *(("stale", 1, feb, two), ("stale", 2, two, None)),
        *(("ahead", 1, future, later), ("ahead", 2, later, None)),
        *(("back", 1, jan, two), ("back", 1, three, None)),
    }


def test_a_new_column_is_added_and_a_dropped_one_stays(database, run):
    one = run(("a", 1))
    two = run(("a", "x"), names="k extra", fingerprint="2", full_refresh=True)
    run(("a", "x"), names="k extra", fingerprint="2")
    assert history(database, "k v extra") == {("a", 1, None, one, two), ("a", None, "x", two, None)}


@pytest.mark.databases("duckdb", "postgres")
def test_a_retyped_column_is_taken_if_it_fits(database):
    for type_ in ("BIGINT", "SMALLINT"):
        build = build_of(database, "k", ("",), strategy=PLAIN)
        sql = f"SELECT 'a' AS k, CAST(1 AS {type_}) AS v, CAST('{{}}' AS JSON) AS j, ARRAY[1] AS l"
        publish(database.adapter(), replace(build, query=query(sql)))
    assert stored(database, names="k v valid_to") == [("a", 1, None)]


@pytest.mark.databases("duckdb", "postgres", "trino")
def test_a_history_of_floats_takes_the_decimals_that_they_keep(database):
    """An upgrade makes a float exact, and 0.1 * 3 is then no longer 0.30000000000000004."""

    def run(type_, *values):
        rows = (f"SELECT {k} AS k, CAST({v} AS {type_}) * 3 AS v" for k, v in enumerate(values))
        build = build_of(database, "k", (0,), strategy=PLAIN, fingerprint=type_)
        build = replace(build, query=query(" UNION ALL ".join(rows)))
        return naive(publish(database.adapter(), build).mark.began)

    one = run("DOUBLE PRECISION", "0.1", "0.5", "NULL", "100000000000")
    two = run("DECIMAL(20,2)", "0.1", "0.7", "0", "100000000000")
    three = run("DECIMAL(20,2)", "0.1", "0.7", "0", "100000000000.01")
    with pytest.raises(DatabaseError, match='"v" changed from'):
        run("DECIMAL(20,2)", "12345678901234567.89")
    assert history(database) == {
        (0, 0.3, one, None),
        *((1, 1.5, one, two), (1, 2.1, two, None)),
        *((2, None, one, two), (2, 0, two, None)),
        *((3, 3e11, one, three), (3, 300000000000.03, three, None)),
    }


def test_what_would_damage_the_history_is_refused(database, run):
    one = run(("a", 1), ("b", 1))
    for rows, options, message in [
        ([("a", "text")], {}, '"v" changed from'),
        ([("a", 1), ("a", 2)], {}, r"(?s)duplicate keys.*k=a, v=2"),
        ([("a", 1)], {"strategy": Snapshot(("v",))}, r"The history .* has duplicate keys"),
        ([("a", 1)], {"names": "id v", "strategy": Snapshot(("id",))}, 'lack the key "id"'),
        ([("a", 1)], {"strategy": replace(PLAIN, valid_to="till")}, 'no timestamp column "till"'),
        ([("a", 1)], {"names": "k valid_to"}, "valid_to=NAME"),
    ]:
        with pytest.raises(DatabaseError, match=message):
            run(*rows, **options)
    for strategy in (Table(), View(), Incremental(merge_key=("k",))):
        with pytest.raises(DatabaseError, match="history is never dropped"):
            run(("a", 1), strategy=strategy, adopt=True, full_refresh=True)
    build = build_of(database, "k v", ("a", 1), strategy=PLAIN)
    empty = query(f"SELECT * FROM ({build.query.sql}) AS _none WHERE 1 = 0")
    with pytest.raises(DatabaseError, match=r"The result is empty, while .* has 2 current rows"):
        publish(database.adapter(), replace(build, query=empty))
    assert history(database) == {("a", 1, one, None), ("b", 1, one, None)}


def test_adopt_carries_on_the_history_of_another_tool(database, run):
    jan, feb = datetime(2024, 1, 1), datetime(2024, 2, 1)
    period = "dbt_valid_from dbt_valid_to"
    rows = rows_sql(database, f"k v {period}", ("a", 0, jan, feb), ("a", 1, feb, None))
    database.sql(f"CREATE TABLE {database.table('t')} AS {rows}")
    database.hand_over("t")
    with pytest.raises(DatabaseError, match="valid_from=NAME"):
        run(("a", 2), adopt=True)
    run(("a", 2), adopt=True, strategy=Snapshot(("k",), (), None, *period.split()))
    versions = sorted(history(database, period=period))
    assert [version[:2] for version in versions] == [("a", 0), ("a", 1), ("a", 2)]
    assert [version[3] for version in versions] == [feb, versions[2][2], None]


def test_a_table_of_ours_becomes_a_snapshot_unless_that_loses_rows(database, run):
    run(("a", 1), ("b", 1), strategy=Incremental(merge_key=("k",)))
    with pytest.raises(DatabaseError, match="would lose 1 of its stored keys"):
        run(("a", 1))
    run(("a", 1), ("b", 1), strategy=Table())
    one = run(("a", 1))
    assert history(database) == {("a", 1, one, None)}


def test_checks_can_see_the_history_as_it_would_be(database, run):
    run(("a", 1), ("b", 1), ("c", 1))
    adapter = database.adapter()
    build = build_of(database, "k v", ("a", 1), ("b", 2), strategy=PLAIN)
    with stage(adapter, build, audited=True) as staged:
        seen = adapter.execute(f"SELECT * FROM {staged.table} AS _t")
        assert len(stored(database)) == 3
        built = staged.publish()
    assert {tuple(map(naive, row)) for row in seen} == history(database)
    assert built.counts == {"added": 1, "closed": 2}


def test_runs_that_publish_at_once_leave_no_overlapping_versions(database, run):
    run(("a", 0))
    staged = threading.Barrier(3, timeout=60)

    def overlap(number, adapter):
        build = build_of(database, "k v", ("a", number), ("b", number), strategy=PLAIN)
        try:
            return publish(adapter, build, lambda rows: staged.wait() >= 0)
        except OutdatedBuild:
            return None

    with ThreadPoolExecutor(3) as pool:
        assert any(list(pool.map(overlap, (1, 2, 3), [database.adapter() for _ in range(3)])))
    for key in "ab":
        versions = sorted((row for row in history(database) if row[0] == key), key=lambda r: r[2])
        assert all(first[3] == then[2] for first, then in pairwise(versions))
        assert versions[-1][3] is None
    assert len(stored(database)) == len(history(database))


def test_a_first_build_can_start_from_a_copy_of_another_history(database, run):
    one = run(("a", 1))
    two = run(("a", 2), name="copy", start_from=database.target("t"), fingerprint="2")
    assert history(database, name="copy") == {("a", 1, one, two), ("a", 2, two, None)}
    assert history(database) == {("a", 1, one, None)}


@pytest.mark.databases("duckdb")
@pytest.mark.parametrize("kind", [WithoutTransactionalDDL, WithoutSessions])
def test_without_a_lock_a_version_that_a_racing_run_left_open_is_closed(database, run, kind):
    one = run(("a", 1), (None, 1))
    raced = one + timedelta(microseconds=1)
    database.sql(f"INSERT INTO {database.table('t')} VALUES (NULL, 2, '{raced}', NULL)")
    with closing(kind(database.resource)) as adapter:
        built = publish(adapter, build_of(database, "k v", ("a", 1), (None, 3), strategy=PLAIN))
    two = naive(built.mark.began)
    assert history(database) == {
        ("a", 1, one, None),
        *((None, 1, one, raced), (None, 2, raced, two), (None, 3, two, None)),
    }


def test_adopt_refuses_a_history_whose_current_versions_end_in_the_far_future(database, run):
    rows = [("a", 1, datetime(2020, 1, 1), datetime(9999, 12, 31))]
    select = rows_sql(database, "k v valid_from valid_to", *rows)
    database.sql(f"CREATE TABLE {database.table('t')} AS {select}")
    database.hand_over("t")
    with pytest.raises(DatabaseError, match=r"(?s)end in the future.*k=a"):
        run(("a", 1), adopt=True)
    database.sql(f"UPDATE {database.table('t')} SET {database.quote('valid_to')} = NULL WHERE TRUE")
    run(("a", 1), adopt=True)
    assert history(database) == {("a", 1, datetime(2020, 1, 1), None)}


@pytest.mark.databases("duckdb", "postgres")
def test_an_infinite_updated_at_costs_no_version(database):
    strategy = Snapshot(("k",), updated_at="u")
    for value in range(3):
        select = f"SELECT 1 AS k, {value} AS v, TIMESTAMP 'infinity' AS u"
        publish(database.adapter(), Build(database.target("t"), query(select), strategy))
    assert stored(database, names="v") == [(0,), (1,), (2,)]


@pytest.mark.databases("duckdb", "postgres")
def test_a_change_of_case_begins_a_version_whatever_the_collation(database):
    blind = "NOCASE"
    if database.name == "postgres":
        blind = database.table("blind")
        settings = "provider = icu, locale = 'und-u-ks-level2', deterministic = false"
        database.sql(f"CREATE COLLATION {blind} ({settings})")
    raw = database.table("raw")
    database.sql(f"CREATE TABLE {raw} (k INTEGER, v TEXT COLLATE {blind})")
    for name in ("ann", "Ann", "Ann"):
        database.sql(f"DELETE FROM {raw}; INSERT INTO {raw} VALUES (1, '{name}')")
        publish(
            database.adapter(), Build(database.target("t"), query(f"SELECT * FROM {raw}"), PLAIN)
        )
    assert stored(database, names="v") == [("Ann",), ("ann",)]


@pytest.mark.databases("duckdb", "postgres")
def test_a_table_with_a_format_1_mark_may_be_partitioned_and_so_loses_no_rows(database, run):
    table, select = database.table("t"), rows_sql(database, "k v", ("old", 1), ("a", 1))
    database.sql(f"CREATE TABLE {table} AS {select}")
    database.sql(f"COMMENT ON TABLE {table} IS '[dagster-malloy:1]'")
    database.hand_over("t")
    with pytest.raises(DatabaseError, match="would lose 1 of its stored keys"):
        run(("a", 1))
    run(("a", 1), full_refresh=True)
    assert stored(database, names="k") == [("a",)]


@pytest.mark.databases("duckdb", "postgres")
@pytest.mark.parametrize("key", "kv")
def test_a_month_and_thirty_days_are_two_versions(database, key):
    for period in ("1 month", "30 days", "30 days"):
        select = query(f"SELECT 1 AS k, INTERVAL '{period}' AS v")
        publish(database.adapter(), Build(database.target("t"), select, Snapshot((key,))))
    assert stored(database, names="k") == [(1,), (1,)]


@pytest.mark.databases("duckdb")
@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("['a' COLLATE NOCASE]", "['A' COLLATE NOCASE]"),
        ("{'n': 'a' COLLATE NOCASE}", "{'n': 'A' COLLATE NOCASE}"),
        ("[INTERVAL '1 day']", "[INTERVAL '24 hours']"),
        ("'12:00:00+01'::TIMETZ", "'11:00:00+00'::TIMETZ"),
    ],
    ids=["list", "struct", "intervals", "offset"],
)
def test_values_that_only_compare_as_equal_are_two_versions(database, one, other):
    for value in (one, other, other):
        select = query(f"SELECT 1 AS k, {value} AS v")
        publish(database.adapter(), Build(database.target("t"), select, PLAIN))
    assert stored(database, names="k") == [(1,), (1,)]


def test_a_change_of_case_or_of_trailing_blanks_begins_a_version(database, run):
    for value in ("an ", "an", "An", "An"):
        run(("a", value))
    assert stored(database, names="v") == [("An",), ("an ",), ("an",)]


@pytest.mark.databases("postgres")
def test_a_snapshot_may_have_more_than_half_the_columns_that_a_select_can(database, run):
    names = " ".join(["k", *(f"c{n}" for n in range(899))])
    one = run(("a", *[1] * 899), ("b", *[1] * 899), names=names)
    two = run(("a", *[1] * 898, 2), names=names)
    assert history(database, "k c898") == {
        ("a", 1, one, two),
        ("a", 2, two, None),
        ("b", 1, one, two),
    }


def test_columns_outside_track_keep_the_values_with_which_a_version_began(database, run):
    options = {"names": "k v seen", "strategy": Snapshot(("k",), track=("v",))}
    one = run(("same", 1, 1), ("edit", 1, 1), **options)
    two = run(("same", 1, 2), ("edit", 2, 2), **options)
    assert history(database, "k v seen") == {
        ("same", 1, 1, one, None),
        *(("edit", 1, 1, one, two), ("edit", 2, 2, two, None)),
    }
