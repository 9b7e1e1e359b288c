"""`since` mends the tables that keep rows, and their readers, after a bad deploy."""

import re

import pytest

from dagster_malloy_warehouses.build.repairs import parse_since

SALES = """
    source: sales is db.table('SCHEMA.raw_sales') extend { measure: takings is amount.sum() }
"""
KEPT = """
    #(dagster) refresh=incremental watermark=d on_change=keep
    query: kept is sales -> { group_by: d; aggregate: takings }
"""
HISTORY = """
    #(dagster) materialize=snapshot merge_key=c
    query: history is sales -> { group_by: c; aggregate: takings }
"""
KEYED = """
    #(dagster) refresh=incremental watermark=d merge_key=id
    query: keyed is sales -> { where: amount > 0; select: id, c, d, amount }
"""
WRONG = "amount.sum()", "amount.sum() * 100"
local = pytest.mark.databases("duckdb", "postgres")


@pytest.fixture
def shop(project):
    def sell(day, customer):
        row = f"{day}, '{customer}', DATE '2024-01-{day:02}', {day}"
        project.database.sql(f"INSERT INTO {project.schema}.raw_sales VALUES ({row})")

    def change(statement):
        """Run SQL on the raw table, with `{NAME}` for a column."""
        names = {name: project.database.quote(name) for name in ("id", "c", "d", "amount")}
        project.database.sql(statement.format(raw=f"{project.schema}.raw_sales", **names))

    rows = (f"{n}, '{c}', DATE '2024-01-0{n}', {n}" for n, c in enumerate("aba", 1))
    project.create("raw_sales", "id c d amount", *rows)
    project.sell, project.change = sell, change
    return project


def since(time, *named):
    return {"since": parse_since(time), "discard_history": named}


def advised(reason):
    return re.search(r"`--since (\S+)`", reason)[1]


def values(shop, name, columns, env=""):
    listed = ", ".join(map(shop.database.quote, columns.split()))
    schema = f"{shop.schema}__{env}" if env else shop.schema
    return sorted(map(tuple, shop.database.sql(f"SELECT {listed} FROM {schema}.{name}")))


def amounts(shop, name, column="takings", env=""):
    return [value for _, value in values(shop, name, f"d {column}", env)]


def test_a_wrong_measure_that_ran_for_three_days_is_reverted_and_repaired(shop):
    readers = """
        query: total is kept -> { aggregate: n is takings.sum() }
        #(dagster) refresh=incremental watermark=d on_change=keep
        query: copied is kept -> { select: d, takings }
        #(dagster) refresh=incremental watermark=valid_from
        query: versions is db.table('SCHEMA.history') -> { select: c, takings, valid_from }
    """
    shop.write(KEPT + HISTORY + readers, sources=SALES)
    shop.build()
    # Only the tables that keep rows still have this day.
    shop.change("UPDATE {raw} SET {d} = DATE '2024-01-02' WHERE {id} = 1")
    before = shop.rows("history")

    shop.edit(*WRONG)
    for day, customer in [(4, "a"), (5, "c"), (6, "c")]:
        shop.sell(day, customer)
        shop.build(only="kept history" + " copied" * (day == 6))
    shop.edit(*reversed(WRONG))
    shop.build(only="kept history copied versions")
    assert amounts(shop, "copied") == [1, 2, 300, 400, 500, 6]

    plan, stored = shop.plan(only="kept history copied total"), shop.rows("history")
    assert advised(plan["kept"]) == advised(plan["copied"]) == "2024-01-03"
    assert "--since" not in plan["total"]
    shop.build(only="kept total copied", run=since(advised(plan["kept"]), "kept"))
    repair = since(advised(plan["history"]), "history")
    assert "removes 7 versions and reopens 2" in shop.plan(only="history", run=repair)["history"]
    log = shop.build(only="history versions", run=repair).log

    assert "2 versions added, 1 closed, 7 removed and 2 reopened" in log
    assert amounts(shop, "kept") == amounts(shop, "copied") == [1, 2, 3, 4, 5, 6]
    assert shop.rows("total") == [(21,)]
    right = [("a", 4), ("a", 8), ("b", 2), ("c", 11)]
    assert values(shop, "history", "c takings") == values(shop, "versions", "c takings") == right
    after = shop.rows("history")
    assert (after[0][:3], after[0][3], after[2]) == (before[0][:3], after[1][2], before[1])
    assert not any("it holds" in reason for reason in shop.plan().values())

    [copy] = re.findall(r'copied to "\w+\.(\w+)"', log)
    shop.build(only="kept", run={"adopt": ["*"], **since("2024-01-05", "kept")})
    assert shop.prune(patterns=["*"]) == {}
    assert shop.rows(copy) == [row for row in stored if row[:3] not in [r[:3] for r in before]]


def test_a_repair_by_key_counts_the_rows_that_it_adds_changes_and_removes(shop):
    shop.sell(4, "a")
    shop.sell(6, "a")
    shop.write(KEYED, sources=SALES)
    shop.build()
    shop.change("UPDATE {raw} SET {amount} = 0 WHERE {id} = 3")
    shop.change("UPDATE {raw} SET {amount} = 9 WHERE {id} IN (1, 2, 4)")
    shop.sell(5, "b")
    log = shop.build(run=since("2024-01-02")).log
    assert "1 row added, 2 changed and 1 removed (watermark >= 2024-01-02)" in log
    assert amounts(shop, "keyed", "amount") == [1, 9, 9, 5, 6]


@local
def test_readers_that_were_not_selected_go_back_in_their_next_run_and_only_then(shop):
    readers = """
        query: middle is keyed -> { select: * }
        #(dagster) materialize=view
        query: seen is middle -> { select: * }
        #(dagster) refresh=incremental watermark=d
        query: far is seen -> { select: d, amount }
        #(dagster) refresh=incremental watermark=id lookback=0
        query: by_id is keyed -> { select: id, d, amount }
        #(dagster) refresh=incremental watermark=id lookback=0 full_refresh=false
        query: guarded is keyed -> { select: id, d, amount }
    """
    shop.write(KEYED + readers, sources=SALES)
    shop.build()
    shop.change("UPDATE {raw} SET {amount} = 20 WHERE {id} = 2")
    shop.build(only="keyed", run=since("2024-01-02"))
    shop.build(only="far")  # Its input is not mended yet.
    shop.build(only="middle")
    assert shop.plan()["far"] == "merge from 2024-01-02: `keyed` was repaired"
    error = shop.attempt().error
    assert re.search(r'guarded" may be wrong.*full_refresh=false.*`since: TIME`', error)
    shop.build(only="guarded", run=since("2", "guarded"))
    for name in ("far", "by_id", "guarded"):
        assert amounts(shop, name, "amount") == [1, 20, 3]
    plan = shop.plan()
    assert [plan[name] for name in ("far", "by_id")] == ["merge from 2024-01-03", "merge from 3"]


@local
def test_rows_that_a_wrong_filter_let_in_leave_the_readers_too(shop):
    readers = """
        #(dagster) refresh=incremental watermark=d
        query: days_ is keyed -> { group_by: d; aggregate: amount is amount.sum() }
        #(dagster) refresh=incremental watermark=d merge_key=id
        query: rows_ is keyed -> { select: id, d, amount }
    """
    shop.write(KEYED.replace("=id", "=id on_change=keep") + readers, sources=SALES)
    shop.build()
    shop.edit("amount > 0", "amount > -9")
    shop.change("INSERT INTO {raw} VALUES (4, 'a', DATE '2024-01-04', -4)")
    shop.sell(5, "a")
    shop.build()
    shop.edit("amount > -9", "amount > 0")
    shop.build()
    shop.change("UPDATE {raw} SET {d} = DATE '2024-01-06' WHERE {id} = 1")
    shop.build(run=since("2024-01-03"))
    for name in ("keyed", "days_", "rows_"):
        assert amounts(shop, name, "amount") == [2, 3, 5, 1]


@local
def test_a_repair_replaces_whole_periods_and_their_wrong_groups(shop):
    monthly = """
        #(dagster) refresh=incremental watermark=m merge_key=[m, who] on_change=keep
        query: monthly is sales -> { group_by: m is d.month, who is upper(c); aggregate: takings }
    """
    shop.write(monthly, sources=SALES)
    shop.build()
    shop.edit("upper(c)", "lower(c)")
    shop.change("INSERT INTO {raw} VALUES (9, 'a', DATE '2024-02-09', 9)")
    shop.build()
    assert advised(shop.plan()["monthly"]) == "2024-01-01"
    shop.edit("lower(c)", "upper(c)")
    shop.build(run=since("2024-01-20T10:00+02:00"))
    assert values(shop, "monthly", "who takings") == [("A", 4), ("A", 9), ("B", 2)]


@local
def test_a_repair_loses_no_row_that_the_source_has_dropped(shop):
    shop.write(KEPT + KEYED.replace("merge_key=id", "merge_key=id on_change=keep"), sources=SALES)
    shop.build()
    shop.edit("d, amount", "d, amount, one is 1")
    shop.change("DELETE FROM {raw} WHERE {id} = 2")
    repair = since("2024-01-01")
    assert "refuse: The repair would lose 1 of the rows" in shop.plan(run=repair)["kept"]
    built = shop.attempt(run=repair)
    assert "Give a `since` after 2024-01-02" in built.error
    assert "left 1 of the stored rows as they were" in built.log
    assert amounts(shop, "kept") == amounts(shop, "keyed", "amount") == [1, 2, 3]
    assert "rows that earlier code wrote" in shop.plan()["keyed"]


@local
def test_a_repair_is_guarded_by_blocking_checks_and_can_be_tried_in_an_environment(shop):
    checks = """
        #(dagster) blocking
        query: check_kept is kept -> { where: takings < 0; select: d }
        #(dagster) blocking
        query: check_history is db.table('SCHEMA.history') -> { where: takings < 0; select: c }
    """
    shop.write(KEPT + HISTORY + checks, sources=SALES)
    shop.build()
    tables, history = shop.tables(), shop.rows("history")
    repair = since("2024-01-01", "kept", "history")
    shop.change("UPDATE {raw} SET {amount} = -2 WHERE {id} = 2")
    assert shop.attempt(run=repair).checks == {"check_kept": False, "check_history": False}
    shop.change("UPDATE {raw} SET {amount} = 20 WHERE {id} = 2")
    assert "alice.history__removed_" in shop.build("alice", run=repair, skip_unchanged=True).log
    assert amounts(shop, "kept", env="alice") == [1, 20, 3]
    assert values(shop, "history", "c takings", "alice") == [("a", 4), ("b", 20)]
    assert (shop.tables(), shop.rows("history")) == (tables, history)
    assert amounts(shop, "kept") == [1, 2, 3]


@local
def test_a_repair_keeps_the_period_in_which_a_purged_source_now_begins(shop):
    monthly = """
        #(dagster) refresh=incremental watermark=m
        query: monthly is sales -> { group_by: m is d.month; aggregate: takings }
        #(dagster) refresh=incremental watermark=m merge_key=m
        query: by_key is sales -> { group_by: m is d.month; aggregate: takings }
        #(dagster) refresh=incremental watermark=d on_change=keep
        query: rows_ is sales -> { where: amount > 0; select: d, amount }
    """
    later = "(0, 'a', DATE '2023-12-09', 7), (8, 'a', DATE '2024-01-02', 8)"
    shop.change(f"INSERT INTO {{raw}} VALUES {later}, (9, 'a', DATE '2024-02-09', 9)")
    shop.write(monthly, sources=SALES)
    shop.build()
    shop.edit("amount > 0", "amount > -1")
    shop.change("DELETE FROM {raw} WHERE {id} < 3")
    error = shop.attempt(run=since("2024-01-02")).error
    assert error.count("may have lost a part") == 3
    assert shop.rows("monthly") == shop.rows("by_key")
    assert [total for _, total in shop.rows("monthly")] == [7, 14, 9]
    assert amounts(shop, "rows_", "amount") == [7, 1, 2, 8, 3, 9]


@local
def test_the_repair_of_a_joined_table_excuses_no_loss_of_rows(shop):
    joined = """
        #(dagster) refresh=incremental watermark=d
        query: people is db.table('SCHEMA.raw_people') -> { select: c, d }
        #(dagster) refresh=incremental watermark=d on_change=keep
        query: joined is sales extend { join_one: people on people.c = c } -> {
          select: d, amount, came is people.d
        }
    """
    shop.create("raw_people", "c d", "'a', DATE '2024-01-01'")
    shop.write(joined, sources=SALES)
    shop.build()
    shop.change("DELETE FROM {raw} WHERE {id} = 2")
    assert "would lose 1 of the rows" in shop.attempt(run=since("2024-01-01", "joined")).error
    assert amounts(shop, "joined", "amount") == [1, 2, 3]


@local
def test_plan_names_the_earliest_row_that_any_run_of_a_wrong_edit_wrote(shop):
    shop.write(KEPT, sources=SALES)
    shop.build()
    shop.edit(*WRONG)
    shop.build()
    shop.edit("watermark=d", 'watermark=d lookback="1 day"')
    shop.build()
    shop.edit(' lookback="1 day"', "")
    shop.edit(*reversed(WRONG))
    assert "not repaired" in shop.plan(run=since("20240101"))["kept"]
    shop.build(run=since(advised(shop.plan()["kept"])))
    assert amounts(shop, "kept") == [1, 2, 3]


@local
def test_a_reader_by_local_days_goes_back_to_the_day_on_which_a_repair_began_there(shop):
    models = """
        #(dagster) refresh=incremental watermark=t
        query: events is db.table('SCHEMA.raw_events') -> { select: t, amount }
        #(dagster) refresh=incremental watermark=d
        query: local_ is events -> {
          timezone: 'America/New_York'
          group_by: d is t::date; aggregate: takings is amount.sum()
        }
    """
    rows = (f"TIMESTAMP '2024-01-0{n} 02:00:00', {n}" for n in (1, 2, 3, 4))
    shop.create("raw_events", "t amount", *rows)
    shop.write(models, sources="")
    shop.build()
    shop.change(f"UPDATE {shop.schema}.raw_events SET {{amount}} = 20 WHERE {{amount}} = 2")
    shop.build(run=since("2024-01-02"))
    assert amounts(shop, "local_") == [1, 20, 3, 4]


@local
def test_a_repair_tells_a_row_that_fails_a_filter_from_one_that_the_source_dropped(shop):
    shop.change("INSERT INTO {raw} VALUES (8, 'a', DATE '2024-01-02', 8)")
    shop.write(KEYED.replace("merge_key=id", "full_refresh=false"), sources=SALES)
    shop.build()
    shop.change("DELETE FROM {raw} WHERE {id} = 8")
    assert "would lose 1 of the rows" in shop.attempt(run=since("2024-01-01")).error
    shop.change("INSERT INTO {raw} VALUES (8, 'a', DATE '2024-01-02', 0)")
    shop.build(run=since("2024-01-01"))
    assert amounts(shop, "keyed", "amount") == [1, 2, 3]


@local
def test_a_snapshot_that_keeps_its_versions_sends_no_reader_of_them_back(shop):
    readers = """
        #(dagster) materialize=snapshot merge_key=id
        query: history is keyed -> { select: id, amount }
        #(dagster) refresh=incremental watermark=valid_from full_refresh=false
        query: versions is db.table('SCHEMA.history') -> { select: amount, valid_from }
    """
    shop.write(KEYED + readers, sources=SALES)
    shop.build()
    shop.change("UPDATE {raw} SET {amount} = 20 WHERE {id} = 2")
    shop.build(only="keyed", run=since("2024-01-02"))
    shop.build()
    assert values(shop, "versions", "amount") == [(1,), (2,), (3,), (20,)]


@local
def test_a_repair_is_refused_while_anything_upstream_still_has_the_edit(shop):
    chain = """
        #(dagster) materialize=view
        query: staged is sales -> { group_by: c; aggregate: takings }
        query: middle is staged -> { select: * }
        #(dagster) materialize=snapshot merge_key=c
        query: history is middle -> { select: * }
    """
    shop.write(chain, sources=SALES)
    shop.build()
    shop.edit(*WRONG)
    shop.build()
    assert "it holds" not in shop.plan()["history"]  # The edit may be right.
    shop.edit(*reversed(WRONG))
    repair, spoiled = since(advised(shop.plan()["history"]), "history"), shop.rows("history")

    both = r'Materialize \["\S*staged", "\S*middle"\] first'
    assert shop.plan(only="history", run=repair)["history"].startswith("refuse")
    assert re.search(both, shop.attempt(only="middle history", run=repair).error)
    assert re.search(r'\["\S*middle"\]', shop.attempt(only="staged history", run=repair).error)
    assert shop.rows("history") == spoiled
    assert shop.plan(only="middle history", run=repair)["history"].endswith("reopens 2")
    shop.build(only="middle history", run=repair)
    assert values(shop, "history", "c takings") == [("a", 4), ("b", 2)]
    assert "it holds" not in shop.plan()["history"]


@pytest.mark.databases("duckdb")
def test_a_repair_looks_at_what_another_load_builds_upstream(shop):
    shop.write("query: staged is sales -> { group_by: c; aggregate: takings }", sources=SALES)
    history = """
        import "m.malloy"
        #(dagster) materialize=snapshot merge_key=c
        query: history is staged -> { select: * }
    """
    shop.write(history, "h.malloy", sources="")
    shop.build()
    shop.edit(*WRONG)

    def repair():
        others = [shop.graph(select=["m.malloy"])]
        return shop.attempt(select=["h.malloy"], others=others, run=since("2024-01-01", "history"))

    assert '"m/staged", which is upstream' in repair().error
    shop.build(only="staged")
    assert not repair().error


@pytest.mark.databases("duckdb")
def test_a_repair_is_refused_while_a_table_upstream_holds_rows_of_the_reverted_edit(shop):
    history = """
        #(dagster) materialize=snapshot merge_key=d
        query: history is kept -> { select: * }
    """
    shop.write(KEPT + history, sources=SALES)
    shop.build()
    for day, edit in [(4, WRONG), (5, WRONG[::-1])]:
        shop.edit(*edit)
        shop.sell(day, "a")
        shop.build()
    spoiled, repair = shop.rows("history"), since("2024-01-04", "history")

    error = shop.attempt(only="history", run=repair).error
    assert re.search(r'from 2024-01-03 on.*`discard_history: \["\S*kept"\]`', error)
    assert shop.rows("history") == spoiled
    # Some of its rows may be past mending, so any repair of that table will do.
    assert "removes" in shop.plan(run=repair)["history"]
    shop.build(only="kept", run=since("2024-01-03", "kept"))
    shop.build(only="history", run=repair)
    assert amounts(shop, "history") == [1, 2, 3, 4, 5]


@local
@pytest.mark.parametrize("first_left", [4, 5, 99])
def test_rows_upstream_that_are_past_mending_hold_up_no_repair(shop, first_left):
    history = """
        #(dagster) materialize=snapshot merge_key=d
        query: history is kept -> { select: * }
    """
    shop.write(KEPT + history, sources=SALES)
    shop.build()
    for day, edit in [(4, WRONG), (5, WRONG[::-1])]:
        shop.edit(*edit)
        shop.sell(day, "a")
        shop.build()
    shop.change(f"DELETE FROM {{raw}} WHERE {{id}} < {first_left}")
    repair = since("2024-01-04", "history")
    if first_left == 4:  # The source still reaches back to the days of the edit.
        assert "needs a repair first" in shop.attempt(only="history", run=repair).error
        shop.build(only="kept", run=since("2024-01-04", "kept"))
    assert "removes" in shop.plan(only="history", run=repair)["history"]
    assert "does not reach back" in shop.build(only="history", run=repair).log
    assert amounts(shop, "history") == amounts(shop, "kept") == [1, 2, 300, 4, 5]
