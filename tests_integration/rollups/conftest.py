"""The shop of the environments' tests, with a rollup on a table of the project."""

import pytest

from dagster_malloy.engine.questions.answers import answer
from dagster_malloy.engine.questions.lookup import find_question
from tests_integration.environments.conftest import Project, finish

ROLLUP = "orders__rollup__order_day__region"
SOURCES = """
    ##! experimental { givens join_types parameters }
    query: clean is db.table('SCHEMA.sales') -> { select: * }
    source: orders is clean extend {
      primary_key: id
      dimension: order_day is placed.day
      #@ preaggregate grain="order_day, region"
      measure:
        revenue is amount.sum()
        n is count()
        basket is amount.avg()
        buyers is count(user_id)
    }
"""
BY_REGION = "orders -> { group_by: region; aggregate: revenue; order_by: region }"


class Shop(Project):
    def __init__(self, database, folder):
        super().__init__(database, folder)
        self.create(
            "sales",
            "id user_id region amount placed",
            "1, 1, 'n', 10, TIMESTAMP '2024-01-31 03:00:00'",
            "2, 1, 'n', 20, TIMESTAMP '2024-02-01 03:00:00'",
            "3, 2, 's', 6, TIMESTAMP '2024-02-01 12:00:00'",
        )

    def write(self, text="", file="m.malloy", sources=SOURCES):
        super().write(text, file, sources)

    def sql(self, statement):
        return self.database.sql(statement.replace("SCHEMA", self.schema))

    def ask(self, text=BY_REGION, env="", **run):
        """Return a question's rows, and what it says of the rollups."""
        with self.run(env, run=run) as engine:

            def fetch():
                query = answer(find_question([engine.context.graph], text, {})[1], engine.context)
                return query.fetch().rows(), str(query.query.routing)

            return finish(engine.call(fetch))


@pytest.fixture
def shop(database, tmp_path):
    shop = Shop(database, tmp_path)
    yield shop
    if shop.tables("alice"):
        database.sql(f"DROP SCHEMA {database.schema}__alice CASCADE")
