"""dbt's keys and relationships, as sources that compile whatever their names and circles."""

from itertools import pairwise

import duckdb
import pytest

from dagster_malloy import MalloyProject
from malloy_core.compile.types import Column
from tests_integration.dbt_semantics import manifests as dbt
from tests_integration.dbt_semantics.manifests import data_test, key, model, relationship


@pytest.fixture
def imported(tmp_path):
    """Return a function that makes tables from SELECTs, and gives a project of their sources."""

    def run(selects, nodes, **sections):
        tables, file = {}, tmp_path / "warehouse.duckdb"
        with duckdb.connect(file, config={"autoinstall_known_extensions": False}) as connection:
            for name, select in selects.items():
                connection.execute(f'CREATE TABLE "{name}" AS {select}')
                described = connection.execute(f'DESCRIBE "{name}"').fetchall()
                tables[name] = (f'main."{name}"', tuple(Column(*row[:2]) for row in described))
        models = {name: model(name) for name in selects} | {n["name"]: n for n in nodes}
        files, notes = dbt.translate("duckdb", models.values(), tables, **sections)
        dbt.save(files, tmp_path / "models")
        project = MalloyProject(tmp_path / "models")
        return files, notes, lambda text: project.query(text, database=str(file)).rows()

    return run


def test_circles_and_two_ways_to_one_parent_can_be_followed(imported):
    _, notes, ask = imported(
        {
            "staff": "FROM (VALUES (1, 'Ann', NULL, 5), (2, 'Bo', 1, 5)) t(id, name, boss_id, team_id)",
            "teams": "SELECT 5 AS id, 'Ops' AS name, 1 AS lead_id, 2 AS deputy",
        },
        [
            *key("staff"),
            *key("teams"),
            relationship("staff", "boss_id", "staff"),
            relationship("staff", "team_id", "teams"),
            relationship("teams", "lead_id", "staff"),
            relationship("teams", "deputy", "staff"),
        ],
    )
    assert not notes
    names = "a is boss.name, b is team.name, c is team.lead.name, d is team.deputy_staff.name"
    assert ask(f"staff -> {{ where: id = 2; select: {names} }}") == [("Ann", "Ops", "Ann", "Bo")]


def test_keywords_functions_and_clashing_names_compile(imported, tmp_path):
    described = {"Year": {"name": "Year", "description": 'Two\n"lines" #1 \\'}}
    described["total"] = {"name": "total", "description": "Of one row."}
    _, notes, ask = imported(
        {
            "source": """SELECT 1 AS "count", 2024 AS "Year", 3 AS "größe m²", 7 AS round_id,
                4 AS total, 0 AS total_value, DATE '2024-01-07' AS "type", 8 AS round""",
            "round": "SELECT 7 AS id, 'last' AS \"table\"",
        },
        [
            model("source", description="A\r\nB", columns=described),
            *key("source", '"count"'),
            *key("round"),
            relationship("source", "round_id", "round"),
        ],
        semantic_models=[
            dbt.semantic_model(
                "source",
                {"row": ("primary", "count")},
                [dbt.time("type", grain="week"), dbt.category("total", "total || 'a''\"\\\n'")],
                [
                    dbt.measure("total", "sum", label='The "total"'),
                    dbt.measure("max", "max", "year"),
                ],
            )
        ],
    )
    assert not notes
    groups = "round_source.`table`, total_dimension, d is day(`type`), `größe m²`"
    rows = ask(f"`source` -> {{ group_by: {groups}; aggregate: total, `max` }}")
    assert rows == [("last", "4a'\"\\\n", 1, 3, 4, 2024)]
    database = str(tmp_path / "warehouse.duckdb")
    fields = MalloyProject(tmp_path / "models").describe("source", database=database)
    descriptions = {field.name: field.description for field in fields}
    assert descriptions["total_value_2"] == "Of one row."
    assert not descriptions["total"]


def test_only_what_dbt_asserts_becomes_a_key_or_a_join(imported):
    weak = {"filtered": {"where": "id > 0"}, "warned": {"severity": "WARN"}}
    weak["lenient"] = {"error_if": ">10"}
    parents = [*weak, "nullable", "texts", "declared"]
    columns = ", ".join(f"1 AS {name}_id" for name in [*parents, "partial"])
    constraints = [{"type": "primary_key", "columns": ["id"]}]
    files, notes, ask = imported(
        dict.fromkeys(parents, "SELECT 1 AS id")
        | {"texts": "SELECT 'a' AS id", "child": f"SELECT {columns}"},
        [
            *(data_test("unique", name, "id", config) for name, config in weak.items()),
            *(data_test("not_null", name, "id") for name in weak),
            data_test("unique", "nullable", "id"),
            *key("texts"),
            model("declared", constraints=constraints, config={"contract": {"enforced": True}}),
            model("warned", constraints=constraints),
            *(relationship("child", f"{name}_id", name) for name in parents),
            relationship("child", "partial_id", "declared", where="declared_id = 1"),
        ],
    )
    joins = [line.strip() for line in files["semantic/marts/child.malloy"].splitlines()]
    assert [line for line in joins if "join_one" in line] == [
        "join_one: declared with declared_id",
        "join_one: nullable on nullable_id = nullable.id",
    ]
    keyed = {path for path, text in files.items() if "primary_key" in text}
    assert keyed == {"semantic/marts/declared.malloy", "semantic/marts/texts.malloy"}
    assert all("no key that dbt asserts" in notes[f"child.{name}_id"] for name in weak)
    assert all(f"unique_{name}_id" in notes for name in weak)
    assert "INTEGER and VARCHAR" in notes["child.texts_id"]
    assert "relationships_child_partial_id" in notes
    assert ask("child -> { select: nullable.id }") == [(1,)]


def test_a_ladder_of_double_joins_does_not_double_at_each_step(imported):
    names = [f"step_{number}" for number in range(24)]
    links = [
        relationship(child, column, parent)
        for child, parent in pairwise(names)
        for column in ("a_id", "b_id")
    ]
    selects = dict.fromkeys(names, "SELECT 1 AS id, 1 AS a_id, 1 AS b_id")
    _, _, ask = imported(selects, [*links, *(test for name in names for test in key(name))])
    assert ask("step_0 -> { select: a.id }") == [(1,)]


def test_a_disabled_entry_is_skipped_whatever_its_shape(imported):
    disabled = [{"name": "retired", "config": {"enabled": False}, "entities": None}]
    sections = dict.fromkeys(("semantic_models", "metrics", "saved_queries"), disabled)
    _, notes, ask = imported({"orders": "SELECT 1 AS id"}, key("orders"), **sections)
    assert (notes, ask("orders -> { select: id }")) == ({}, [(1,)])
