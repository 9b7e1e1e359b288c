"""dbt's metrics as measures, against MetricFlow's meaning worked out by hand."""

import pytest

from dagster_malloy import MalloyResource
from malloy_core.compile.types import Column
from tests_integration.dbt_semantics import manifests as dbt
from tests_integration.dbt_semantics.manifests import category, derived, measure, simple

USERS = ("id, tier, region_id", ["1, 'gold', 1", "2, NULL, 2", "3, 'plain', 9"])
REGIONS = ("id, title", ["1, 'north'", "2, 'south'"])
SALES = (
    "id, user_id, shop, amount, status, is_gift, sold_at",
    [
        "1, 1, 'a', 10, 'paid', true, TIMESTAMP '2024-01-07 10:00:00'",
        "2, 1, 'a', 5, 'open', false, TIMESTAMP '2024-01-08 23:00:00'",
        "3, 2, 'a', NULL, NULL, NULL, TIMESTAMP '2024-02-01 12:00:00'",
        "4, 7, 'b', NULL, 'open', false, TIMESTAMP '2024-02-02 00:00:00'",
    ],
)
STATUS = "{{ Dimension('sale__status') }}"
MODELS = [
    dbt.semantic_model(
        "sales",
        {"sale": ("primary", "id"), "buyer": ("foreign", "user_id")},
        [dbt.time("sold_at"), category("status"), category("source", "lower(shop)")],
        [
            measure("amount", "sum"),
            measure("sales", "sum", "1"),
            measure("priced", "count", "amount"),
            measure("buyers", "count_distinct", "user_id"),
            measure("gifts", "sum_boolean", "is_gift"),
            measure("lowest", "min", "amount"),
            measure("unpaid", "sum", "case when status <> 'paid' then 1 else 0 end"),
            measure("letters", "sum", "length(status)"),
            measure("typical", "median", "amount"),
            measure("balance", "sum", "amount", non_additive_dimension={"name": "sold_at"}),
        ],
        time="sold_at",
    ),
    dbt.semantic_model(
        "users",
        {"buyer": ("primary", "id"), "region": ("foreign", "region_id")},
        [category("tier")],
        [measure("people", "count", "id")],
    ),
    dbt.semantic_model("regions", {"region": ("primary", "id")}, [category("title")]),
]
PAID = {"name": "sales", "alias": "paid", "filter": dbt.where(f"{STATUS} = 'paid'")}
OWN = {"semantic_model": "sales", "agg": "max", "expr": "amount"}
# Each metric's value in the shops a and b.
TRANSLATED = [
    (simple("amount"), 15, None),
    (simple("sales"), 3, 1),
    (simple("priced"), 2, 0),
    (simple("buyers"), 2, 1),
    (simple("gifts"), 1, 0),
    (simple("lowest"), 5, None),
    (simple("unpaid"), 1, 1),
    (simple("letters"), 8, 4),
    (simple("filled", "amount", fill_nulls_with=0), 15, 0),
    (simple("marked", "amount", fill_nulls_with=-1), 15, -1),
    (simple("others", "sales", f"{STATUS} != 'paid'"), 1, 1),
    (simple("closed", "sales", f"not ({STATUS} in ('open', 'void'))"), 1, None),
    (simple("paid_gifts", "gifts", f"{STATUS} = 'paid'"), 1, None),
    (simple("golden", "amount", "{{ Dimension('buyer__tier') }} = 'gold'"), 15, None),
    (simple("strangers", "sales", "{{ Dimension('buyer__tier') }} is null"), 1, 1),
    (simple("south", "sales", "{{ Dimension('region__title', ['buyer']) }} like 's%'"), 1, None),
    (simple("early", "sales", "{{ Entity('buyer') }} < 2"), 2, None),
    (simple("till", "sales", "{{ TimeDimension('metric_time', 'day') }} <= '2024-02-01'"), 3, None),
    (
        simple("week", "amount", "{{ TimeDimension('metric_time', 'week') }} = '2024-01-08'"),
        5,
        None,
    ),
    (dbt.metric("share", "ratio", numerator=PAID, denominator={"name": "priced"}), 0.5, None),
    (dbt.metric("third", "ratio", numerator=PAID, denominator={"name": "sales"}), 1 / 3, None),
    (derived("rest", "amount - sales", "amount", "sales"), 12, None),
    (dbt.metric("highest", "simple", metric_aggregation_params=OWN), 10, None),
]
UNTRANSLATED = [
    (simple("typical"), "median"),
    (simple("balance"), "non-additive"),
    (derived("above", "amount - typical", "amount", "typical"), "reads `typical`"),
    (derived("growth", "sales", {"name": "sales", "offset_window": {"count": 1}}), "offset"),
    (derived("per_person", "sales - people", "sales", "people"), "`sales` and `users`"),
    (derived("odd", "mystery(sales)", "sales"), "MYSTERY(sales)"),
    (dbt.metric("so_far", "cumulative", measure={"name": "amount"}), "cumulative"),
    (dbt.metric("converted", "conversion"), "conversion"),
    (simple("loyal", "sales", "{{ Metric('sales', group_by=['buyer']) }} > 1"), "another metric"),
    (simple("jinja", "sales", f"{STATUS} = '{{{{ env_var('X') }}}}'"), "Jinja"),
    (simple("lost", "sales", "{{ Dimension('buyer__age') }} > 1"), "buyer__age"),
]
SAVED = {
    "name": "daily",
    "query_params": {
        "metrics": ["sales"],
        "group_by": ["TimeDimension('metric_time', 'month')", "Dimension('buyer__tier')"],
        "where": dbt.where("{{ Entity('buyer') }} < 3"),
    },
}


def translate(kind, tables, *others):
    metrics = [case[0] for case in TRANSLATED + UNTRANSLATED] + [simple("people"), *others]
    nodes = [dbt.model(name) for name in tables]
    sections = {"semantic_models": MODELS, "metrics": metrics, "saved_queries": [SAVED]}
    return dbt.translate(kind, nodes, tables, **sections)


def test_metrics_give_the_numbers_that_dbt_defines(database, tmp_path):
    tables = {}
    for name, (columns, rows) in {"users": USERS, "regions": REGIONS, "sales": SALES}.items():
        pairs = zip(rows[0].split(", "), columns.split(", "), strict=True)
        first = ", ".join(f"{value} AS {column}" for value, column in pairs)
        union = " UNION ALL SELECT ".join([first, *rows[1:]])
        database.sql(f"CREATE TABLE {database.table(name)} AS SELECT {union}")
    adapter = database.adapter()
    for name in ("users", "regions", "sales"):
        tables[name] = (database.table(name), adapter.describe_table(database.table(name)))
    adapter.close()
    files, _ = translate(
        database.name, tables, derived("each", "sales / buyers", "sales", "buyers")
    )
    names = ", ".join(f"`{metric['name']}`" for metric, *_ in TRANSLATED)
    files["q.malloy"] = f"""
        import "semantic/marts/sales.malloy"
        query: q is sales -> {{ group_by: `source`; aggregate: {names}, each; order_by: 1 }}
        query: saved is sales -> daily
    """
    dbt.save(files, tmp_path)

    def fetch(query):
        file = tmp_path / "q.malloy"
        return MalloyResource().execute_query(file, query, database=database.resource)

    a, b = fetch("q").to_dicts()
    rounds = database.name in ("postgres", "redshift", "trino")
    assert (a["each"], b["each"]) == (1 if rounds else 1.5, 1)
    for metric, *expected in TRANSLATED:
        if (database.name, metric["name"]) == ("snowflake", "week"):
            continue  # fakesnow ignores WEEK_START.
        found = [row[metric["name"]] for row in (a, b)]
        found = [value if value is None else float(value) for value in found]
        assert found == pytest.approx(expected, abs=1e-6), metric["name"]
    saved = {(month.month, tier, n) for month, tier, n in fetch("saved").rows()}
    assert saved == {(1, "gold", 2), (2, None, 1)}


def test_a_metric_that_no_measure_equals_is_listed_with_the_reason():
    types = {"sold_at": "TIMESTAMP", "is_gift": "BOOLEAN"}
    types |= dict.fromkeys(("tier", "title", "shop", "status"), "VARCHAR")
    tables = {
        name: (name, tuple(Column(c, types.get(c, "INTEGER")) for c in columns.split(", ")))
        for name, (columns, _) in {"users": USERS, "regions": REGIONS, "sales": SALES}.items()
    }
    files, notes = translate("duckdb", tables)
    assert notes.keys() == {metric["name"] for metric, _ in UNTRANSLATED}
    for metric, reason in UNTRANSLATED:
        assert reason in notes[metric["name"]]
        assert f"measure: {metric['name']} " not in files["semantic/marts/sales.malloy"]
