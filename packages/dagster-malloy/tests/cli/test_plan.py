"""`plan` says what `build` then does."""

import json
import random
import re

import pytest

MODEL = """
query: costs is orders -> { select: id, placed, amount }
#(dagster) refresh=incremental watermark=placed
query: daily is costs -> { group_by: placed; aggregate: total is amount.sum() }
"""


@pytest.fixture
def plan(on_shop):
    def plan(*flags):
        code, output, _ = on_shop("plan", "--format", "json", *flags)
        rows = json.loads(output)
        assert code == any(row["action"] == "refuse" for row in rows)
        assert all(row["reason"].startswith(row["action"]) for row in rows)
        return {row["asset"].removeprefix("m/"): row["reason"] for row in rows}

    return plan


def test_it_writes_nothing_and_creates_no_database(shop, on_shop, command, tmp_path):
    shop.write(MODEL)
    code, output, _ = on_shop("plan")
    assert (code, output.splitlines()[-1]) == (0, "Plan: create 2.")
    assert "m/daily: create: its table is missing" in output
    assert shop.sql("SELECT count(*) FROM duckdb_tables() WHERE comment IS NOT NULL") == [(0,)]
    (shop.models / "m.malloy").write_text(
        'query: q is duckdb.sql("SELECT 1 AS n") -> { select: n }'
    )
    assert command("plan", shop.models, "--database", tmp_path / "new.duckdb")[0] == 0
    assert not (tmp_path / "new.duckdb").exists()


def test_it_names_the_start_and_the_edit_and_what_is_not_known_yet(shop, on_shop, plan):
    shop.write(MODEL)
    on_shop("build")
    [(newest,)] = shop.sql("SELECT max(placed) FROM orders")
    assert plan()["daily"] == f"merge from {newest}"
    assert plan("--changed") == dict.fromkeys(["costs", "daily"], "skip: it has not changed")
    shop.write(MODEL.replace("placed, amount", "placed, amount is amount * 2"))
    assert plan("--changed") == {
        "costs": "rebuild whole: its SQL changed",
        "daily": "rebuild whole: the query `costs` changed; it is refused if that would lose "
        "stored rows, which depends on the new rows of `costs`",
    }
    assert "(rebuild whole: the query `costs` changed)" in on_shop("build", "--changed")[2]


def test_it_counts_the_rows_that_a_rebuild_would_lose(shop, on_shop, plan):
    shop.write(MODEL + "query: top_ is daily -> { select: total }")
    on_shop("build")
    shop.sql("DELETE FROM costs WHERE placed = (SELECT min(placed) FROM costs)")
    shop.write(MODEL.replace("sum()", "max()") + "query: top_ is daily -> { select: total }")
    found = plan("--assets", "daily+")
    assert "would lose 1 of its rows" in found["daily"]
    assert "--full-refresh --assets m/daily" in found["daily"]
    assert found["top_"] == "skip: something upstream is refused"
    assert plan("--assets", "daily", "--full-refresh") == {
        "daily": "rebuild whole: a full refresh was asked for"
    }


def test_a_reader_is_planned_against_the_columns_that_its_input_will_have(shop, on_shop, plan):
    shop.write(MODEL)
    on_shop("build")
    shop.write(MODEL.replace("placed, amount", "placed, net is amount"))
    assert "undefined value amount" in plan()["daily"]
    shop.write(
        MODEL.replace("placed, amount", "placed, net is amount").replace("amount.s", "net.s")
    )
    assert plan()["daily"].startswith("rebuild whole")


def test_it_refuses_a_table_that_is_not_ours_until_it_is_adopted(shop, plan):
    shop.write(MODEL)
    shop.sql("CREATE TABLE costs AS SELECT id, placed, amount FROM orders")
    assert "--adopt" in plan()["costs"]
    assert plan("--adopt", "costs")["costs"] == "rebuild whole: something else built it"


def test_it_foresees_a_skip_as_far_as_the_rows_are_known(shop, on_shop, plan):
    rows = shop.models / "rows.csv"
    shop.write(
        "query: a is duckdb.table('rows.csv') -> { select: n }\nquery: b is a -> { select: n }"
    )
    rows.write_text("n\n1\n")
    on_shop("build", "--skip-unchanged")
    assert {*plan("--skip-unchanged").values()} == {"skip: its SQL and inputs are unchanged"}
    rows.write_text("n\n2\n")
    assert "may be skipped" in plan("--skip-unchanged")["b"]


STORAGE = {
    "table": "",
    "view": "materialize=view",
    "merged": "refresh=incremental watermark=id merge_key=id",
    "ranged": "refresh=incremental watermark=id",
}
READS = {"a": ["orders"], "b": ["orders"], "c": ["a", "b"], "d": ["c"], "e": ["d", "a"]}


class Edits:
    """Five tables, each of which has all the orders' ids, and a number that shows its code."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.factor = dict.fromkeys(READS, 1)
        self.storage = {name: self.chance.choice(list(STORAGE)) for name in READS}
        self.table = {name: name for name in READS}

    def make_one(self):
        name, pick = self.chance.choice(list(READS)), self.chance.choice
        match pick(["edit", "edit", "swap", "store", "move"]):
            case "edit":
                self.factor[name] = pick([1, 2, 3])
            case "swap":
                self.factor["a"], self.factor["b"] = self.factor["b"], self.factor["a"]
            case "store":
                self.storage[name] = pick(list(STORAGE))
            case "move":
                self.table[name] = pick([name, f"{name}2"])

    def text(self):
        lines = []
        for name, (start, *joined) in READS.items():
            joins = "".join(f" extend {{ join_one: {each} on {each}.id = id }}" for each in joined)
            amount = " - 7 * ".join(["amount", *(f"{each}.amount" for each in joined)])
            lines += [
                f"#(dagster) table={self.table[name]} {STORAGE[self.storage[name]]}",
                f"query: {name} is {start}{joins} -> {{ select: id, amount is ({amount}) * {self.factor[name]} }}",
            ]
        return "\n".join(lines)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_it_foretells_each_build_and_changed_leaves_what_a_first_build_gives(
    shop, on_shop, plan, seed
):
    edits, actions = Edits(seed), set()
    for step in range(12):
        for _ in range(edits.chance.randint(1, 2)):
            edits.make_one()
        shop.write(edits.text())
        some = ["--assets", ",".join(edits.chance.sample(list(READS), 2))]
        env = ["--env", "alice"]
        is_last_of_round = step % 4 == 3
        choices = [[], some, [*some, "--changed"], [*some, "--full-refresh"], [*env, "--changed"]]
        flags = ["--changed"] if is_last_of_round else edits.chance.choice(choices)
        foretold, (_, _, log) = plan(*flags), on_shop("build", *flags)
        built = dict(re.findall(r"^Built m/(\w): .* s \((.*)\)$", log, re.MULTILINE))
        failed = set(re.findall(r"^Failed m/(\w)$", log, re.MULTILINE))
        writes = {k: v for k, v in foretold.items() if not v.startswith(("skip", "refuse"))}
        assert built == {name: reason.partition("; ")[0] for name, reason in writes.items()}, log
        assert failed == {name for name, why in foretold.items() if why.startswith("refuse")}, log
        actions |= {reason.split()[0] for reason in foretold.values()}
        if not is_last_of_round:
            continue
        assert not failed, log
        fresh = f"fresh{step}"
        assert on_shop("build", "--env", fresh, "--full-refresh")[0] == 0
        for table in edits.table.values():
            rows = f"FROM {{}}.{table} ORDER BY id".format
            assert shop.sql(rows("main")) == shop.sql(rows(f"main__{fresh}")), (table, log)
    assert {"rebuild", "skip:"} <= actions


def test_an_environment_merges_into_its_copy_of_productions_table(shop, on_shop, plan):
    shop.write(MODEL)
    on_shop("build")
    assert plan("--env", "alice")["daily"].startswith("merge from")


def test_it_foresees_a_new_type_that_comes_through_an_unedited_table(shop, on_shop, plan):
    shop.write(
        "query: a is duckdb.table('orders') -> { select: id, user_id }\n"
        "#(dagster) refresh=incremental watermark=id\nquery: b is a -> { select: * }"
    )
    assert on_shop("build")[0] == 0
    shop.sql("ALTER TABLE orders ALTER user_id TYPE varchar")
    assert "does not fit its query" in plan()["b"]
    assert on_shop("build")[0] == 1


THROUGH_A_VIEW = """
query: a is duckdb.table('orders') -> { select: id }
source: theirs is duckdb.table('their_view')
query: b is theirs -> { select: id }
query: c is b -> { select: * }
"""


@pytest.fixture
def their_view(shop, on_shop):
    shop.write(THROUGH_A_VIEW)
    assert on_shop("build", "--assets", "a")[0] == 0
    shop.sql("CREATE VIEW their_view AS SELECT * FROM a")
    assert on_shop("build")[0] == 0


@pytest.mark.usefixtures("their_view")
@pytest.mark.parametrize("flags", [[], ["--changed"]])
def test_it_does_not_know_the_new_columns_of_a_users_view(shop, on_shop, plan, flags):
    shop.write(THROUGH_A_VIEW.replace("select: id", "select: id, amount"))
    found = plan(*flags)
    assert found["a"].startswith("rebuild")
    assert re.match(r"unknown: .*columns of `a`.*amount", found["b"], re.DOTALL)
    assert found["c"] == "unknown: it depends on something upstream that is unknown"
    assert plan("--assets", "b")["b"].startswith("refuse")
    assert on_shop("build", *flags)[0] == 0
    rows = "SELECT id, amount FROM {} ORDER BY id".format
    assert shop.sql(rows("c")) == shop.sql(rows("orders"))


@pytest.mark.usefixtures("their_view")
@pytest.mark.parametrize(
    "reader",
    [
        "b -> { select: typo }",
        "b extend { join_cross: n is duckdb.table('nope') } -> { select: * }",
    ],
)
def test_a_fault_that_no_new_column_explains_is_found_behind_a_view(shop, on_shop, plan, reader):
    shop.write(f"""
        query: a is duckdb.table('orders') -> {{ select: id, amount }}
        query: b is duckdb.table('their_view') -> {{ select: * }}
        query: c is {reader}
    """)
    assert plan()["c"].startswith("refuse")
    assert on_shop("validate")[0] == 1


@pytest.mark.usefixtures("their_view")
def test_a_new_column_does_not_explain_a_fault_that_has_its_letters(shop, on_shop):
    shop.write("""
        query: a is duckdb.table('orders') -> { select: id, n is amount }
        query: b is duckdb.table('their_view') -> { select: typo }
    """)
    assert on_shop("validate")[0] == 1


@pytest.mark.usefixtures("their_view")
def test_a_column_that_a_star_takes_from_a_users_view_is_unknown_further_down(shop, on_shop, plan):
    shop.write("""
        query: a is duckdb.table('orders') -> { select: id, amount }
        query: b is duckdb.table('their_view') -> { select: * }
        query: c is b -> { select: amount }
    """)
    assert plan()["c"].startswith("unknown: it depends on the new columns of `a`")
    assert plan("--assets", "a,c")["c"].startswith("refuse")
    assert on_shop("validate")[0] == 0
    assert on_shop("build")[0] == 0


@pytest.mark.usefixtures("their_view")
def test_behind_a_users_view_only_other_columns_leave_a_doubt(shop, on_shop, plan):
    shop.write(THROUGH_A_VIEW.replace("theirs -> { select: id", "theirs -> { select: nope"))
    assert plan()["b"].startswith("refuse")
    assert plan()["c"] == "skip: something upstream is refused"
    shop.write(THROUGH_A_VIEW.replace("select: id", "select: amount", 1))
    assert "it may fail, which depends on the new columns of `a`" in plan()["b"]
    shop.write(THROUGH_A_VIEW)
    shop.sql("DROP TABLE a")
    assert plan()["b"].startswith("unknown")
    assert on_shop("build")[0] == 0
