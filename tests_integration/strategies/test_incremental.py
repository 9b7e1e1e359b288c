import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import date, datetime, timedelta
from decimal import Decimal

import pytest

from dagster_malloy_warehouses.build.mark import Owner, read_mark
from dagster_malloy_warehouses.build.pipeline import Build, plan, stage
from dagster_malloy_warehouses.build.strategies import Incremental, OutdatedBuild, Table
from malloy_core.errors import DatabaseError
from tests_integration.adapters.queries import build_of, keys, publish, query, rows_sql, stored

BY_KEY = Incremental("w", ("k",))
BY_RANGE = Incremental("w")
both = pytest.mark.parametrize("strategy", [BY_KEY, BY_RANGE], ids=["key", "range"])


@pytest.fixture
def run(database):
    adapter = database.adapter()

    def run(strategy, *rows, names="k w", code="1", **options):
        build = build_of(database, names, *rows, strategy=strategy, fingerprint=code, **options)
        return publish(adapter, build)

    return run


def start_of(database, strategy):
    build = build_of(database, "k w", ("", 0), strategy=strategy, fingerprint="1")
    return plan(database.adapter(), build).strategy.start


def test_without_a_key_the_rows_from_the_start_on_are_replaced(database, run):
    run(BY_RANGE, ("a", 1), ("b", 2), ("c", 2))
    built = run(BY_RANGE, ("late", 1), ("b", 2), ("d", 3), ("d", 3))
    assert stored(database) == [("a", 1), ("b", 2), ("d", 3), ("d", 3)]
    assert built.counts == {"written": 3, "replaced": 2}


def test_with_a_key_only_the_rows_of_the_same_key_are_replaced(database, run):
    run(BY_KEY, ("a", 1), ("b", 2), ("gone", 2))
    built = run(BY_KEY, ("a", 3), ("b", 2), ("c", 4), ("late", 1))
    assert stored(database) == [("a", 3), ("b", 2), ("c", 4), ("gone", 2)]
    assert built.counts == {"added": 1, "changed": 1, "removed": 0}


def test_only_a_row_with_other_values_counts_as_changed(database, run):
    merged, names = Incremental(merge_key=("k",)), "k text n"
    rows = [(None, "a", 1), (1, None, 1), (2, "a", 1), (3, "a", 1), (4, "a", None)]
    assert run(merged, *rows, names=names).counts == {"added": 5, "changed": 0, "removed": 0}
    assert run(merged, *rows, names=names).counts == {"added": 0, "changed": 0, "removed": 0}
    rows[2:] = [(2, "A", 1), (3, "a", None), (4, "a", 0), (5, "a", 1)]
    assert run(merged, *rows, names=names).counts == {"added": 1, "changed": 3, "removed": 0}


def test_the_last_digits_of_a_float_are_no_change(database):
    adapter, merged = database.adapter(), Incremental(merge_key=("k",))
    double, changed = adapter.load_types["double"], []
    for value in ("0.3", "0.30000000000000004", "0.31"):
        k, n = map(database.quote, "kn")
        select = query(f"SELECT 1 AS {k}, CAST('{value}' AS {double}) AS {n}")
        changed.append(
            publish(adapter, Build(database.target("t"), select, merged)).counts["changed"]
        )
    assert changed == [0, 0, 1]


def test_a_null_key_equals_null_and_no_value(database, run):
    merged = Incremental(merge_key=("a", "b"))
    run(merged, ("", 0, 1), (None, 0, 1), ("", None, 1), (None, None, 1), names="a b n")
    run(merged, (None, 0, 2), (None, None, 2), ("x", 1, 2), names="a b n")
    expected = [("", 0, 1), ("", None, 1), ("x", 1, 2), (None, 0, 2), (None, None, 2)]
    assert stored(database) == expected


@pytest.mark.parametrize(
    ("top", "lookback", "start"),
    [
        (10, 2, 8),
        (Decimal("2.5"), 0.1, Decimal("2.4")),
        (date(2024, 3, 1), timedelta(hours=12), date(2024, 2, 29)),
        (datetime(2024, 3, 1, 5, 6, 7), timedelta(days=1), datetime(2024, 2, 29, 5, 6, 7)),
    ],
    ids=["integer", "decimal", "date", "timestamp"],
)
def test_the_start_is_the_highest_watermark_less_the_lookback(database, run, top, lookback, start):
    strategy = Incremental("w", lookback=lookback)
    run(strategy, ("a", top))
    found = start_of(database, strategy)
    assert (found.replace(tzinfo=None) if isinstance(found, datetime) else found) == start
    run(strategy, ("a", top), ("late", start))
    assert stored(database, names="k") == [("a",), ("late",)]


@both
def test_a_row_from_the_future_hides_nothing(database, run, strategy):
    rows = [("a", date(2024, 1, 1)), ("typo", date(2099, 1, 1))]
    run(strategy, *rows)
    run(strategy, *rows, ("b", date(2024, 1, 2)))
    assert stored(database, names="k") == [("a",), ("b",), ("typo",)]


@pytest.mark.parametrize("first", [True, False], ids=["first", "later"])
def test_duplicate_keys_and_null_watermarks_fail_and_are_shown(database, run, first):
    if not first:
        run(BY_KEY, ("a", 1))
    with pytest.raises(DatabaseError, match=r"(?s)duplicate keys.*\n  k=null, w=[56]\n  k=null"):
        run(BY_KEY, ("a", 2), (None, 5), (None, 6))
    with pytest.raises(DatabaseError, match=r'(?s)null watermark "w" in 1 .*\n  k=b, w=null'):
        run(BY_KEY, ("a", 2), ("b", None))
    assert database.relations() == {} if first else stored(database) == [("a", 1)]


def test_an_empty_result_does_not_erode_the_table(database, run):
    run(BY_RANGE, ("a", 1), ("b", 2))
    with pytest.raises(DatabaseError, match=r"empty from 2 on.*full_refresh"):
        run(BY_RANGE, ("a", 1))
    assert stored(database) == [("a", 1), ("b", 2)]


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (Incremental("updated"), r'watermark names "updated".*Did you mean "updated_at"'),
        (Incremental(merge_key=("key",)), r'merge_key names "key".*columns are: id, updated_at'),
        (Incremental("id"), "Name a date, timestamp or number"),
        (Incremental("updated_at", lookback=3), "lookback must be a duration"),
        (Incremental("n", lookback=timedelta(days=3)), "lookback must be a number"),
    ],
    ids=["watermark", "key", "text", "number", "duration"],
)
def test_tags_that_do_not_suit_the_result_are_refused(database, run, strategy, message):
    with pytest.raises(DatabaseError, match=message):
        run(strategy, ("a", date(2024, 1, 1), 1), names="id updated_at n")
    assert database.relations() == {}


@both
def test_a_changed_query_rebuilds_the_table_unless_that_loses_rows(database, run, strategy):
    run(strategy, ("a", 1, 1), ("b", 2, 1), names="k w n")
    run(strategy, ("a", 1, 2), ("b", 2, 2), names="k w n", code="2")
    with pytest.raises(DatabaseError, match=r'lose.*(k=a|"w" is 1).*on_change=keep.*full_refresh'):
        run(strategy, ("b", 2, 3), names="k w n", code="3")
    assert stored(database) == [("a", 1, 2), ("b", 2, 2)]
    built = run(strategy, ("b", 2, 3), names="k w n", code="3", full_refresh=True)
    assert stored(database) == [("b", 2, 3)]
    assert built.counts == {"written": 1, "replaced": 2}


def test_a_changed_strategy_loses_no_rows_either(database, run):
    run(BY_KEY, ("a", 1), ("b", 2))
    for other in (BY_RANGE, Table()):
        with pytest.raises(DatabaseError, match="would lose 1 of its stored keys"):
            run(other, ("b", 2))
    with pytest.raises(DatabaseError, match="no key or watermark in common"):
        run(Incremental("v"), (1,), names="v")
    run(Table(), ("a", 0), ("b", 2))
    assert stored(database) == [("a", 0), ("b", 2)]


def test_on_change_keep_carries_on_and_adds_columns(database, run):
    keeping = replace(BY_KEY, keep_on_change=True)
    run(keeping, ("a", 1, 7), ("b", 2, 7), names="k w old")
    built = run(keeping, ("b", 2, "x"), names="k w new", code="2")
    assert stored(database) == [("a", 1, 7, None), ("b", 2, None, "x")]
    assert built.mark.mixed
    with pytest.raises(DatabaseError, match='"old" changed from'):
        run(keeping, ("b", 2, "x"), names="k w old", code="3")


def test_full_refresh_false_forbids_every_whole_rebuild(database, run):
    protected = replace(BY_KEY, may_rebuild=False)
    run(protected, ("a", 1))
    run(protected, ("b", 2), full_refresh=True)
    with pytest.raises(DatabaseError, match=r"full_refresh=false forbids.*on_change=keep"):
        run(protected, ("a", 1), ("b", 3), code="2")
    assert stored(database) == [("a", 1), ("b", 2)]


def test_adopt_keeps_the_rows_of_a_table_that_fits(database, run):
    rows = rows_sql(database, "k w", ("a", 1), ("b", 2))
    database.sql(f"CREATE TABLE {database.table('t')} AS {rows}")
    database.hand_over("t")
    with pytest.raises(DatabaseError, match='its rows lack "n"'):
        run(BY_KEY, ("c", 3, 0), names="k w n", adopt=True)
    run(BY_KEY, ("b", 3), adopt=True)
    run(BY_KEY, ("c", 4))
    assert stored(database) == [("a", 1), ("b", 3), ("c", 4)]


def test_adopt_refuses_a_table_with_duplicate_keys(database, run):
    rows = rows_sql(database, "k w", ("a", 1), ("a", 2))
    database.sql(f"CREATE TABLE {database.table('t')} AS {rows}")
    with pytest.raises(DatabaseError, match=r"The stored table .* has duplicate keys"):
        run(BY_KEY, ("b", 3), adopt=True)


def test_a_query_that_filters_itself_may_give_no_row_before_the_start(database, run):
    run(BY_RANGE, ("a", 2))
    early = query(rows_sql(database, "k w", ("b", 1), ("a", 2)), givens=("WATERMARK",))
    build = build_of(database, "k", ("",), strategy=BY_RANGE, fingerprint="1")
    with pytest.raises(DatabaseError, match=r"(?s)1 of its rows lie before the start, 2.*k=b"):
        publish(database.adapter(), replace(build, query=early))


@pytest.mark.parametrize(
    ("first", "then"),
    [(BY_KEY, BY_KEY), (BY_RANGE, BY_RANGE), (keys("k", "a", "b"), keys("k", "b", "c"))],
    ids=["key", "range", "partitions"],
)
def test_checks_can_see_the_table_as_it_would_be(database, run, first, then):
    run(first, ("a", 1), ("b", 2))
    adapter = database.adapter()
    rows = ("a", 1), ("b", 3), ("c", 4)
    build = build_of(database, "k w", *rows, strategy=then, fingerprint="1")
    with stage(adapter, build, audited=True) as staged:
        seen = sorted(map(tuple, adapter.execute(f"SELECT * FROM {staged.table} AS _t")))
        assert stored(database) == [("a", 1), ("b", 2)]
        staged.publish()
    assert seen == stored(database) == [("a", 1), ("b", 3), ("c", 4)]


@both
def test_of_two_overlapping_runs_the_later_one_stands(database, run, strategy):
    run(strategy, ("old", 0), ("a", 1))
    early, late = (
        build_of(database, "k w", ("old", 0), ("a", n), strategy=strategy, fingerprint="1")
        for n in (2, 3)
    )
    with stage(database.adapter(), early) as slow:
        publish(database.adapter(), late)
        assert slow.publish().superseded
    assert stored(database) == [("a", 3), ("old", 0)]


def test_a_run_is_outdated_if_the_table_was_rebuilt_beneath_it(database, run):
    run(BY_KEY, ("a", 1))
    rebuild = build_of(database, "k w", ("a", 0), strategy=BY_KEY, fingerprint="2")
    increment = build_of(database, "k w", ("b", 2), strategy=BY_KEY, fingerprint="1")
    with stage(database.adapter(), rebuild) as first, stage(database.adapter(), increment) as then:
        first.publish()
        with pytest.raises(OutdatedBuild):
            then.publish()
    assert stored(database) == [("a", 0)]


def test_runs_that_publish_at_once_hold_each_key_once(database, run):
    run(BY_KEY, ("a", 1))
    staged = threading.Barrier(3, timeout=60)
    build = build_of(database, "k w", ("b", 2), strategy=BY_KEY, fingerprint="1")

    def overlap(adapter):
        try:
            return publish(adapter, build, lambda rows: staged.wait() >= 0)
        except OutdatedBuild:
            return None

    with ThreadPoolExecutor(3) as pool:
        assert any(list(pool.map(overlap, [database.adapter() for _ in range(3)])))
    assert stored(database) == [("a", 1), ("b", 2)]


def test_a_first_build_starts_from_a_copy_only_of_an_unchanged_table(database, run):
    run(BY_KEY, ("a", 1))
    owner, production = Owner("shop", ".", "q"), database.target("t")
    run(BY_KEY, ("b", 2), name="same", start_from=production, owner=owner)
    run(BY_KEY, ("b", 2), name="edited", start_from=production, code="2")
    assert stored(database, "same") == [("a", 1), ("b", 2)]
    assert stored(database, "edited") == [("b", 2)]
    assert stored(database) == [("a", 1)]
    assert read_mark(database.adapter(), database.target("same")).owner == owner


@pytest.mark.databases("postgres")
def test_postgres_gets_the_indexes_that_it_lacks(database, run):
    def indexed():
        found = database.sql(
            f"SELECT indexdef FROM pg_indexes WHERE schemaname = '{database.schema}'"
        )
        return sorted(definition.partition("btree ")[2] for (definition,) in found)

    database.sql(f"CREATE TABLE {database.table('t')} (k text, w integer, PRIMARY KEY (k, w))")
    database.hand_over("t")
    for _ in range(2):
        run(BY_KEY, ("a", 1), adopt=True)
    assert indexed() == ["(k, w)", "(w)"]


@pytest.mark.databases("postgres")
@pytest.mark.parametrize(
    ("first", "then"),
    [
        (BY_KEY, BY_KEY),
        (BY_RANGE, BY_RANGE),
        (keys("w", *map(str, range(1001))), keys("w", "1000")),
    ],
    ids=["key", "range", "partitions"],
)
def test_postgres_reads_few_of_the_rows_that_a_run_leaves_alone(database, first, then):
    adapter = database.adapter()
    rows = query("SELECT k, k / 100 AS w FROM generate_series(1, 100050) AS t (k)")
    publish(adapter, Build(database.target("t"), rows, first))

    def read():
        adapter.execute("SELECT pg_stat_force_next_flush()")
        [(count,)] = adapter.execute(
            "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables"
            f" WHERE relid = '{database.table('t')}'::regclass"
        )
        return count

    before = read()
    publish(adapter, Build(database.target("t"), rows, then))
    assert 51 <= read() - before < 1000


@pytest.mark.databases("duckdb", "postgres")
@pytest.mark.parametrize("odd", ["NaN", "Infinity"])
def test_a_watermark_that_is_no_finite_number_does_not_count(database, odd):
    def run(*values):
        rows = (f"SELECT CAST('{value}' AS DOUBLE PRECISION) AS w" for value in values)
        build = Build(database.target("t"), query(" UNION ALL ".join(rows)), BY_RANGE)
        publish(database.adapter(), build)

    run(1, 2, odd)
    run(2, 3)
    assert stored(database, names="w") == [(1,), (2,), (3,)]
