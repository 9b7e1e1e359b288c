"""A repair that is killed, or overtaken, loses nothing."""

from contextlib import suppress
from datetime import timedelta
from itertools import count

import pytest

from dagster_malloy_warehouses.build.mark import read_mark
from dagster_malloy_warehouses.build.pipeline import stage
from dagster_malloy_warehouses.build.repairs import as_text, parse_since, unseen
from dagster_malloy_warehouses.build.strategies import Incremental, OutdatedBuild, Snapshot
from tests_integration.adapters.queries import build_of, publish, stored

RIGHT, WRONG = [("a", 1, 1), (None, 2, 1), ("c", 3, 1)], [("a", 1, 9), ("x", 2, 9), ("c", 3, 9)]
WRITES = ("CREATE", "DELETE", "INSERT", "MERGE", "COMMENT", "ALTER", "COMMIT", "BEGIN")
strategies = pytest.mark.parametrize(
    "strategy", [Snapshot(("k",)), Incremental("w", lookback=9)], ids=["snapshot", "incremental"]
)


class Killed(BaseException):
    pass


def deployed(database, strategy):
    """Store right rows and then wrong ones. Return the right ones as stored, and the repair."""
    adapter = database.adapter()
    publish(adapter, build_of(database, "k w n", *RIGHT, strategy=strategy))
    right = stored(database)
    built = publish(adapter, build_of(database, "k w n", *WRONG, strategy=strategy))
    since = parse_since(as_text(built.mark.began) if strategy.keeps_history else "1")
    return right, build_of(database, "k w n", *RIGHT, strategy=strategy, since=since)


def killed(database, repair, is_time):
    """Run a repair that dies before the write at which `is_time`. Tell whether it died."""
    adapter, writes, deaths = database.adapter(), count(1), []

    def execute(sql, *rest, run=adapter.execute):
        if deaths or (sql.lstrip().startswith(WRITES) and is_time(next(writes))):
            deaths.append(sql)  # Nor does it clean up.
            raise Killed
        return run(sql, *rest)

    adapter.execute = execute
    with suppress(Killed):
        publish(adapter, repair)
    adapter.close()
    return bool(deaths)


@strategies
@pytest.mark.databases("duckdb", "postgres", "trino", "snowflake")
def test_a_repair_that_dies_before_any_write_leaves_the_old_rows_or_the_new(database, strategy):
    right, repair = deployed(database, strategy)
    wrong = stored(database)
    if not database.adapter().transactional_ddl:
        # These are slow, and a look before each write shows what a kill there would leave.
        def is_announced(_):
            return stored(database) != wrong or read_mark(watcher, repair.target).repairs

        watcher = database.adapter()
        assert killed(database, repair, is_announced)
        assert stored(database) == wrong
        killed(database, repair, lambda _: stored(database) != wrong)
    else:
        for survived in count():
            died = killed(database, repair, lambda writes, last=survived: writes > last)
            if stored(database) != wrong:
                break
            assert died
        assert survived > 0
    assert stored(database) == right
    assert read_mark(database.adapter(), repair.target).repairs  # Its readers will hear of it.
    names = [name for name in database.relations() if "__removed_" in name]
    copies = [{row[:3] for row in stored(database, name)} for name in names]
    assert (set(WRONG) in copies) == strategy.keeps_history
    assert all(rows >= set(WRONG) for rows in copies)


@strategies
@pytest.mark.databases("duckdb", "postgres")
def test_a_repair_that_a_later_run_overtakes_starts_again(database, strategy):
    _, repair = deployed(database, strategy)
    with stage(database.adapter(), repair) as staged:
        publish(database.adapter(), build_of(database, "k w n", *WRONG, strategy=strategy))
        with pytest.raises(OutdatedBuild):
            staged.publish()


@pytest.mark.databases("duckdb")
def test_a_reader_hears_of_a_repair_that_took_days_to_compute(database):
    _, repair = deployed(database, Incremental("w", lookback=9))
    adapter = database.adapter()
    with stage(adapter, repair) as staged:
        read = adapter.now() + timedelta(days=2)
        adapter.now = lambda: read + timedelta(hours=1)
        assert unseen(staged.publish().mark.repairs, read, ())
