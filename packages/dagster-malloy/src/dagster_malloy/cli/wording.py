"""How the command line spells the settings that errors suggest."""

from malloy_core.errors import Remedy, Wording

PER_RUN: Wording = {
    Remedy.ADOPT: "Or take it over: run `build` with `--adopt ASSET_NAMES`.",
    Remedy.BUILD_FIRST: "Run `build` with `--assets ASSET_NAMES` first, and then the repair.",
    Remedy.DISCARD_ROWS: "If the rows should go, build those partitions with "
    "`--full-refresh --assets ASSET_NAMES`.",
    Remedy.FULL_REFRESH: "To rebuild it whole, run `build` for it alone, with "
    "`--full-refresh --assets ASSET_NAMES`.",
    Remedy.GIVENS: "Set it with --givens, or declare a default.",
    Remedy.SINCE: "To repair it, first `build` what is upstream from the right code. Then run "
    "`build` with `--assets ASSET_NAMES --since TIME`.",
}
"""The remedies that are flags in a Dagster project too. The rest are set in its code there."""

WORDING: Wording = {
    **PER_RUN,
    Remedy.BLOCKING_CHECKS: "To have the other checks block, pass --blocking-checks.",
    Remedy.CLI_PATH: "Put it on PATH.",
    Remedy.DATABASE: "Pass --database, set `database` under [tool.dagster-malloy] in "
    "pyproject.toml, or describe the connection in malloy-config.json.",
    Remedy.DATABASE_FOR_EACH: "Give each connection its database, with --database NAME=DATABASE.",
    Remedy.PROJECT_DIR: "Create it, or set --project-dir to the folder that its path starts from.",
    Remedy.SAME_SCHEMA: "If it was built with --target-schema, pass the same here.",
    Remedy.TARGET_SCHEMA: "Pass --target-schema, or tag the query #(dagster) schema=NAME.",
}
