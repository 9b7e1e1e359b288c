"""A reader with a mark of format 2 carries on when its input's fingerprint is worked out anew.

The recording is what format 2 made of chains.malloy, on top of the tables of format_1.sql.
"""

import json
import shutil
from pathlib import Path

import pytest

from dagster_malloy.cli.main import main
from tests_integration.upgrades.shop import Shop

KEPT = ["of_clean", "of_large", "of_gross", "of_pair", "of_hidden"]


@pytest.fixture
def shop(tmp_path, capsys):
    def command(name, *flags):
        capsys.readouterr()
        return main([name, str(shop.models), "--database", str(shop.file), *flags])

    def refused():
        command("plan", "--format", "json")
        rows = json.loads(capsys.readouterr().out)
        return {row["asset"].partition("/")[2] for row in rows if row["action"] == "refuse"}

    shop = Shop(tmp_path, 1)
    shop.edit("plain.malloy", "#(dagster) partition_by=region", "")
    shutil.copy(Path(__file__).with_name("chains.malloy"), shop.models)
    shop.sql(Path(__file__).with_name("formats_1_and_2.sql").read_text())
    shop.sql("DROP TABLE by_region; DELETE FROM orders WHERE id = 1")
    shop.sql("INSERT INTO orders VALUES (4, 2, 40, '2024-06-15', 'south')")
    shop.command, shop.refused = command, refused
    return shop


@pytest.mark.parametrize("dropped", ["", "pair gross", "clean net duty pair hidden"])
def test_readers_keep_their_rows(shop, dropped):
    for name in dropped.split():
        shop.sql(f"DROP TABLE {name}")
    for _ in range(2):
        assert shop.command("build", "--assets", "clean,names,net,duty,gross,pair,hidden") == 0
    assert shop.command("build", "--assets", ",".join(KEPT)) == 0  # The view keeps its old mark.
    assert shop.command("build") == 0
    for name in KEPT:
        assert shop.sql(f"SELECT id FROM {name} ORDER BY 1") == [(1,), (2,), (3,), (4,)]
    assert shop.sql("SELECT amount FROM of_gross ORDER BY id") == [(29,), (59,), (89,), (119,)]


@pytest.mark.parametrize(
    ("old", "new", "dropped", "refused"),
    [
        ("id, names.name", "id, name is upper(names.name)", "pair", {"of_clean"}),
        ("amount > 5", "amount > 6", "pair", {"of_large"}),
        ("rest is duty.amount", "rest is -duty.amount", "pair", {"of_pair"}),
        ("amount * 2", "amount * 3", "pair duty gross", {"of_gross", "of_pair"}),
        ("amount - 1", "amount - 2", "pair", {"of_gross", "of_pair", "of_hidden"}),
    ],
)
def test_an_edit_that_comes_with_the_upgrade_is_seen(shop, old, new, dropped, refused):
    for name in dropped.split():
        shop.sql(f"DROP TABLE {name}")
    shop.edit("chains.malloy", old, new)
    assert shop.refused() == refused
    assert shop.command("build", "--assets", "clean,names,large,net,duty,gross,pair,hidden") == 0
    assert shop.refused() == refused
    shop.edit("chains.malloy", new, old)
    assert shop.refused() == set()
