"""The `database` fixture, which runs a test on every backend in `databases/`.

`@pytest.mark.databases("postgres", "redshift")` limits a test to some, and `-k postgres` a run.
"""

import os
import pkgutil
from contextlib import ExitStack
from fnmatch import fnmatchcase
from importlib import import_module

import pytest

from tests_integration import databases

NAMES = [
    module.name
    for module in pkgutil.iter_modules(databases.__path__)
    if module.name != "backend" and "_" not in module.name
]
SLOW = ("trino", "snowflake", "bigquery", "redshift")


def backend(name):
    return import_module(f"{databases.__name__}.{name}").BACKEND


def pytest_configure(config):
    config.addinivalue_line("markers", "databases(*names): the backends that a test is for")


def pytest_generate_tests(metafunc):
    if "database" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("databases")
        names = [name for name in NAMES if not only or name in only.args]
        # By default, a test that can run on DuckDB runs only there.
        slow = (*SLOW, "postgres") if "duckdb" in names else SLOW
        cases = [pytest.param(name, marks=[pytest.mark.slow] * (name in slow)) for name in names]
        metafunc.parametrize("database", cases, indirect=True)


def pytest_collection_modifyitems(config, items):
    """Under `MALLOY_TEST_TRINO_CASES=first`, run each shared test on Trino with one case."""
    if os.environ.get("MALLOY_TEST_TRINO_CASES") != "first":
        return
    seen, kept, others = set(), [], []
    for item in items:
        parameters = getattr(item, "callspec", None) and item.callspec.params
        is_shared = parameters and item.path.parent.name != "trino"
        test = is_shared and parameters.get("database") == "trino" and item.function
        (others if test and test in seen else kept).append(item)
        seen.add(test)
    items[:] = kept
    config.hook.pytest_deselected(items=others)


@pytest.fixture(scope="session")
def servers():
    """Return a function that starts a backend's server, once."""
    started = {}
    with ExitStack() as stack:

        def server(database_type):
            # Backends that inherit `serve` share their server.
            key = database_type.serve.__func__
            if key not in started:
                started[key] = stack.enter_context(database_type.serve())
            return started[key]

        yield server


@pytest.fixture
def database(request, servers, tmp_path_factory):
    database_type = backend(request.param)
    others = [part for part in request.node.callspec.id.split("-") if part != request.param]
    test = request.node.originalname + (f"[{'-'.join(others)}]" if others else "")
    database = database_type(servers(database_type), tmp_path_factory.mktemp(request.param))
    for pattern, gap in database.gaps.items():
        named = pattern in (test, request.node.originalname)
        if named or fnmatchcase(test, pattern.replace("[", "[[]")):
            raises = pytest.RaisesExc(gap.raises, match=gap.match)
            request.applymarker(pytest.mark.xfail(reason=gap.reason, raises=raises, strict=True))
    database.set_up()
    yield database
    database.tear_down()
