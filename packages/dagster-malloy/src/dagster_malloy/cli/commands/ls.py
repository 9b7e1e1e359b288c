"""List the assets, their checks and what each depends on.

examples:
  dagster-malloy ls models
  dagster-malloy ls models --execution-mode warehouse --json
"""

import argparse
import json
from typing import Any

from dagster_malloy.cli import flags
from dagster_malloy.cli.output import terminal
from dagster_malloy.engine.graph.builder import Naming, build_graph
from dagster_malloy.engine.models import ModelGraph, key_text
from dagster_malloy.engine.options import GraphOptions
from malloy_core.errors import ConfigError

Listing = dict[str, list[dict[str, Any]]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_path(parser)
    flags.add(parser, "--select", "--exclude", "--blocking-checks", "--model-checks")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--execution-mode",
        choices=("dataframe", "warehouse"),
        help="warehouse lists queries as the tables that build makes; dataframe lists them as a"
        " loader with no db_resource_key would (default: warehouse in a project with settings, "
        "and otherwise dataframe)",
    )
    text = "where tables are built; needs --execution-mode warehouse"
    flags.add(parser, "--target-schema", help=text)


def run(arguments: argparse.Namespace) -> None:
    values = flags.folder_options(arguments)
    if not (arguments.settings.values or arguments.execution_mode):
        del values["execution_mode"]
    if arguments.target_schema and values.get("execution_mode") != "warehouse":
        raise ConfigError("--target-schema applies to tables. Add --execution-mode warehouse.")
    options = GraphOptions(**values)
    with terminal.working("Reading the models"):
        listing = as_data(build_graph(Naming(options)))
    print(json.dumps(listing, indent=2) if arguments.json else as_text(listing), flush=True)
    has_frames = any(asset["kind"] == "dataframe" for asset in listing["assets"])
    if has_frames and not (options.execution_mode or arguments.json):
        terminal.say(("For the tables that build makes, add --execution-mode warehouse.", "dim"))


def as_data(graph: ModelGraph) -> Listing:
    assets = [
        {
            "key": asset.label,
            "kind": asset.role,
            "file": asset.node.file,
            "line": asset.node.definition.line,
            "table": asset.target and str(asset.target),
            "deps": sorted(map(key_text, asset.deps)),
        }
        for _, asset in sorted(graph.own.items())
    ]
    checks = [
        {
            "name": check.name,
            "asset": key_text(check.key),
            "file": check.node.file,
            "line": check.node.definition.line,
            "blocking": check.blocks,
            "severity": check.severity,
        }
        for check in graph.checks
    ]
    return {"assets": assets, "checks": checks}


def as_text(listing: Listing) -> str:
    blocks = {
        asset["key"]: [
            f"{asset['key']}  ({asset['kind']}, {asset['file']}:{asset['line']})",
            *(f"  <- {dep}" for dep in asset["deps"]),
        ]
        for asset in listing["assets"]
    }
    for check in listing["checks"]:
        effect = "blocking" if check["blocking"] else check["severity"]
        block = blocks.setdefault(check["asset"], [f"{check['asset']}  (upstream)"])
        block.append(f"  check {check['name']}  ({effect}, {check['file']}:{check['line']})")
    total = f"Assets: {len(listing['assets'])}. Checks: {len(listing['checks'])}."
    return "\n".join([*(line for block in blocks.values() for line in block), "", total])
