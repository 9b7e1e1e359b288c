"""Any order of partition runs and reruns that covers the data equals the unpartitioned result."""

import random
from datetime import datetime, timedelta

import dagster as dg
import pytest

ZONE = "America/New_York"
# The clocks go forward on the 10th.
DAYS = dg.DailyPartitionsDefinition("2024-03-08", end_date="2024-03-12", timezone=ZONE)
KINDS = dg.StaticPartitionsDefinition(["a", "b'", "c"])
GIVENS = (
    "##! experimental.givens\ngiven: PARTITION_START :: timestamp, PARTITION_END :: timestamp\n"
)
OWN_FILTER = "where: ts >= $PARTITION_START and ts < $PARTITION_END;"
LOCAL_DAYS = f"timezone: '{ZONE}'; group_by: d is ts::date, kind; aggregate: n is count()"
SHAPES = {
    "timestamps": (DAYS, "partition_by=ts", "", "select: ts, kind"),
    "local_dates": (DAYS, "partition_by=d", OWN_FILTER, LOCAL_DAYS),
    "windows": (
        KINDS,
        "partition_by=kind",
        "",
        "group_by: kind; aggregate: n is count(), every is all(count())",
    ),
    "grid": (
        dg.MultiPartitionsDefinition({"day": DAYS, "kind": KINDS}),
        "partition_by { day=d kind=kind }",
        OWN_FILTER,
        LOCAL_DAYS,
    ),
}


@pytest.mark.databases("duckdb", "postgres")
@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("shape", SHAPES)
def test_partition_runs_in_any_order_make_the_whole_result(warehouse, shape, seed):
    partitions, tag, own_filter, body = SHAPES[shape]
    chance = random.Random(f"{shape}{seed}")
    moments = [datetime(2024, 3, 8, 5) + timedelta(hours=chance.randrange(95)) for _ in range(80)]
    kinds = ["'a'", "'b'''", "'c'"]
    warehouse.create(
        "hits", "ts kind", [f"TIMESTAMP '{at}', {chance.choice(kinds)}" for at in moments]
    )
    assets = warehouse.load(
        f"{GIVENS}query: whole is db.table('SCHEMA.hits') -> {{ {body} }}\n"
        f"#(dagster) {tag}\nquery: parts is db.table('SCHEMA.hits') -> {{ {own_filter} {body} }}",
        partitions_def=partitions,
    )
    assert warehouse.run(assets, selection="m/whole").error == ""

    keys = partitions.get_partition_keys()
    left = set(keys)
    while left:
        first = chance.choice(sorted(left) if chance.random() < 0.7 else keys)
        last = chance.choice(
            [k for k in keys if all(map(str.__le__, first.split("|"), k.split("|")))]
        )
        span = {
            "dagster/asset_partition_range_start": str(first),
            "dagster/asset_partition_range_end": str(last),
        }
        result = warehouse.run(assets, selection="m/parts", tags=span)
        assert result.success, result.error
        left -= {
            event.materialization.partition for event in result.get_asset_materialization_events()
        }
    assert warehouse.rows("parts") == warehouse.rows("whole")
