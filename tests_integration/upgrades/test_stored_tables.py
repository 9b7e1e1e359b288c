"""Tables as each release really stored them carry on, and no upgrade rebuilds one that keeps rows.

If this fails, the change would rebuild users' tables. Mend the change, not the recordings.
"""

import json
from pathlib import Path

import pytest

from dagster_malloy.cli.main import main
from dagster_malloy_warehouses.build.mark import VERSION, parse_mark
from tests_integration.upgrades.shop import Shop

KEPT = ["named", "daily", "archive", "doubled", "of_doubled", "history", "of_spring", "own_spring"]
later_formats = pytest.mark.parametrize("mark_format", range(2, VERSION + 1))


@pytest.fixture
def shop(tmp_path, mark_format):
    """The recorded tables, after the source has lost its first order and gained another."""
    shop = Shop(tmp_path, mark_format)
    shop.sql(Path(__file__).with_name(f"format_{mark_format}.sql").read_text())
    shop.sql("DELETE FROM orders WHERE id = 1")
    shop.sql("INSERT INTO orders VALUES (4, 2, 40, '2024-06-15', 'south')")
    return shop


@pytest.fixture
def plan(shop, capsys):
    def plan(*flags):
        capsys.readouterr()
        main(["plan", str(shop.models), "--database", str(shop.file), "--format", "json", *flags])
        rows = json.loads(capsys.readouterr().out)
        return {row["asset"].partition("/")[2]: row["action"] for row in rows}

    return plan


def marks(shop):
    listed = "SELECT {0}_name, comment FROM duckdb_{0}s() WHERE comment IS NOT NULL".format
    found = shop.sql(f"{listed('table')} UNION ALL {listed('view')}")
    return {name: parse_mark(comment) for name, comment in found}


@pytest.mark.parametrize("mark_format", range(1, VERSION + 1))
def test_every_table_carries_on_and_gets_the_current_format(shop, mark_format):
    before = marks(shop)
    assert {mark.version for mark in before.values()} == {mark_format}
    kept = ["by_region", *KEPT * (mark_format > 1)]
    for _ in range(2):
        built = shop.build()
        assert [name for name in kept if not built[name]["malloy/reason"].startswith("merge")] == []
    assert shop.sql("FROM by_region ORDER BY 1") == [("north", 10), ("south", 90)]
    after = marks(shop)
    assert {mark.version for mark in after.values()} == {VERSION}
    assert [name for name, mark in after.items() if mark.mixed] == ["doubled"] * (mark_format > 1)
    if mark_format > 1:
        assert all(after[name].fingerprint == mark.fingerprint for name, mark in before.items())
        recipes = [
            (mark.recipe, after[name].recipe) for name, mark in before.items() if mark.recipe
        ]
        assert all(old.malloy == new.malloy for old, new in recipes)
        for name in ("named", "archive", "doubled", "of_doubled", "history"):
            assert shop.sql(f"SELECT id FROM {name} ORDER BY 1") == [(1,), (2,), (3,), (4,)]
        assert shop.sql("SELECT count(*) FROM daily") == [(4,)]


@later_formats
def test_readers_carry_on_whichever_of_their_inputs_were_built_since(shop):
    for inputs in (["clean", "doubled", "spring"], ["large", "names"]):
        shop.build(only=[*inputs, "by_region"])
        built = shop.build(only=[*KEPT, "by_region"])
        assert all(built[name]["malloy/reason"].startswith("merge") for name in KEPT)


@later_formats
def test_only_a_correction_makes_a_table_outdated(plan, mark_format):
    corrected = {"spring": "rebuild", "of_spring": "merge", "own_spring": "merge"}
    due = {name: action for name, action in plan("--changed").items() if action != "skip"}
    assert due.items() >= (corrected if mark_format == 2 else {}).items()
    # A later release may correct more. It may never rebuild a table that keeps rows.
    assert {due.get(name, "merge") for name in KEPT} == {"merge"}


@later_formats
@pytest.mark.parametrize(
    ("file", "old", "new", "refused"),
    [
        ("plain.malloy", "amount > 0", "amount > 1", {"named", "daily", "archive"}),
        ("plain.malloy", "select: id, name", "select: id, name is upper(name)", {"named"}),
        ("kept.malloy", "2024-Q2", "2024-Q3", {"of_spring", "own_spring"}),
        ("kept.malloy", "is amount * 2", "is amount * 4", {"of_doubled"}),
    ],
)
def test_an_edit_that_comes_with_the_upgrade_is_seen(shop, plan, file, old, new, refused):
    shop.edit(file, old, new)
    assert {name for name, action in plan().items() if action == "refuse"} == refused


@later_formats
def test_an_edit_beneath_a_view_is_seen_though_the_view_is_not_built_again(shop, plan):
    shop.edit("plain.malloy", "amount > 0", "amount > 1")
    assert plan("--assets", "daily") == {"daily": "merge"}
    shop.build(only=["clean", "by_region"])
    assert plan("--assets", "daily") == {"daily": "refuse"}


@later_formats
def test_an_environment_starts_from_productions_tables(shop):
    command = ["build", str(shop.models), "--database", str(shop.file), "--env", "alice"]
    assert main([*command, "--assets", "named,history"]) == 0
    assert shop.sql("SELECT id FROM main__alice.named ORDER BY 1") == [(1,), (2,), (3,)]


@later_formats
def test_prune_drops_a_table_that_was_not_built_since_the_upgrade(shop):
    (shop.models / "kept.malloy").unlink()
    command = ["prune", str(shop.models), "--database", str(shop.file), "--yes"]
    assert main([*command, "--assets", "daily"]) == 0
    assert {"daily", "named"} & marks(shop).keys() == {"named"}


@later_formats
def test_readers_carry_on_if_a_corrected_input_is_dropped_or_its_edit_reverted(shop, plan):
    shop.build()
    shop.sql("DROP TABLE spring")
    assert plan()["of_spring"] == "merge"
    shop.edit("kept.malloy", "2024-Q2", "2024-Q3")
    shop.build(only=["spring", "by_region"])
    assert plan()["of_spring"] == "refuse"
    shop.edit("kept.malloy", "2024-Q3", "2024-Q2")
    assert shop.build()["of_spring"]["malloy/reason"].startswith("merge")


@later_formats
def test_a_new_check_is_recorded_in_an_old_mark(shop, capsys):
    shop.edit("plain.malloy", "query: clean", "#(dagster) unique=id\nquery: clean")
    command = ["build", str(shop.models), "--database", str(shop.file), "--assets", "clean"]
    for summary in ("1 passed", "Nothing has changed"):
        assert main([*command, "--changed"]) == 0
        assert summary in capsys.readouterr().out
    assert shop.build()["named"]["malloy/reason"].startswith("merge")


@later_formats
def test_a_reader_carries_on_if_a_corrected_input_is_dropped_before_the_upgrade(shop):
    shop.sql("DROP TABLE spring")
    assert shop.build()["of_spring"]["malloy/reason"].startswith("merge")
