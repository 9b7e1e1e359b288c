# /// script
# requires-python = ">=3.10,<3.14"
# dependencies = ["dbt-core>=1.11,<1.12", "dbt-duckdb", "dbt-postgres"]
#
# [tool.uv]
# exclude-newer = "2027-01-01T00:00:00Z"
# ///
"""Runs dbt commands, one for each argument, and prints how each node ended as JSON.

dbt has an environment of its own, since its pins are not ours.
"""

import json
import sys

from dbt.cli.main import dbtRunner

statuses = {}
for command in sys.argv[1:]:
    done = dbtRunner().invoke([*command.split(), "--log-level", "none"])
    if done.exception:
        raise done.exception
    for result in done.result.results if command.startswith("build") else ():
        statuses[result.node.unique_id] = [str(result.status), result.message]
print(json.dumps(statuses))
