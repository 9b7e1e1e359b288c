"""dbt's `manifest.json`: the parts of its published schema, version 12, that an import reads."""

import codecs
import re
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from malloy_core.errors import ConfigError

COMPILE = "dbt compile --full-refresh"
_SCHEMAS = (12, 20)
"""dbt Core writes version 12 from 1.8 on. dbt Fusion calls the same schema 20."""

Names = str | list[str] | None
Version = str | int | float | None


def listed(names: Names) -> list[str]:
    """Return a setting that dbt takes as one name or as several."""
    return [names] if isinstance(names, str) else names or []


class Constraint(Struct, frozen=True):
    type: str
    columns: list[str] | None = None
    """Only a model's constraint has them, and not a column's."""
    expression: str | None = None
    to: str | None = None
    to_columns: list[str] | None = None


class DocumentedColumn(Struct, frozen=True):
    """A column as a YAML file describes it. The table need not have it."""

    name: str
    description: str | None = None
    data_type: str | None = None
    constraints: list[Constraint] = []
    quote: bool | None = None

    @property
    def in_sql(self) -> str:
        return f'"{self.name}"' if self.quote and '"' not in self.name else self.name


class Hook(Struct, frozen=True):
    sql: str


class Contract(Struct, frozen=True):
    enforced: bool = False


class Config(Struct, frozen=True):
    """The settings of every kind of node. dbt lets a model give any value to another kind's."""

    enabled: bool | None = True
    materialized: str | None = None
    database: str | None = None
    schema: str | None = None
    meta: dict[str, Any] | None = None
    pre_hook: list[Hook] = field(default_factory=list, name="pre-hook")
    post_hook: list[Hook] = field(default_factory=list, name="post-hook")
    sql_header: str | None = None
    grants: dict[str, Any] | None = None
    contract: Contract | None = None
    indexes: Any = None
    cluster_by: Any = None
    sort: Any = None
    partition_by: Any = None
    transient: Any = None
    # Incremental models
    unique_key: Names = None
    full_refresh: bool | None = None
    incremental_strategy: str | None = None
    incremental_predicates: Any = None
    predicates: Any = None
    merge_update_columns: Any = None
    merge_exclude_columns: Any = None
    event_time: Any = None
    batch_size: Any = None
    lookback: Any = None
    begin: Any = None
    # Snapshots
    strategy: Any = None
    updated_at: Any = None
    check_cols: Any = None
    hard_deletes: str | None = None
    invalidate_hard_deletes: Any = None
    snapshot_meta_column_names: dict[str, str | None] | None = None
    dbt_valid_to_current: str | None = None
    # Seeds
    column_types: dict[str, Any] | None = None
    delimiter: str | None = None
    # Tests
    severity: str | None = None
    where: Any = None
    limit: Any = None
    fail_calc: str | None = None
    warn_if: str | None = None
    error_if: str | None = None
    store_failures: bool | None = None


class DependsOn(Struct, frozen=True):
    nodes: list[str] = []
    macros: list[str] = []


class TestMetadata(Struct, frozen=True):
    name: str
    namespace: str | None = None
    kwargs: dict[str, Any] = {}


class InjectedCte(Struct, frozen=True):
    """An ephemeral model, as dbt has put it into the SQL of a reader."""

    id: str
    sql: str | None = None


class Period(Struct, frozen=True):
    count: int | None = None
    period: str | None = None


class Freshness(Struct, frozen=True):
    warn_after: Period | None = None
    error_after: Period | None = None
    filter: str | None = None


class Declared(Struct, frozen=True):
    """Anything that a file of a dbt package declares."""

    name: str
    package_name: str
    original_file_path: str
    """The file, from its package's root."""


class Node(Declared, frozen=True):
    """A model, seed, snapshot, test, source, analysis, hook (`operation`) or function."""

    unique_id: str
    resource_type: str
    path: str
    """The file, from the folder of its kind, such as `models`."""
    fqn: list[str] = []
    database: str | None = None
    schema: str | None = None
    alias: str | None = None
    relation_name: str | None = None
    """The table's name as compiled SQL spells it. An ephemeral model has none."""
    config: Config = Config()
    unrendered_config: dict[str, Any] = {}
    description: str | None = None
    columns: dict[str, DocumentedColumn] = {}
    constraints: list[Constraint] = []
    tags: list[str] = []
    meta: dict[str, Any] = {}
    group: str | None = None
    version: Version = None
    latest_version: Version = None
    language: str | None = "sql"
    raw_code: str | None = None
    compiled_code: str | None = None
    extra_ctes: list[InjectedCte] = []
    depends_on: DependsOn = DependsOn()
    patch_path: str | None = None
    """`PACKAGE://FILE`: the YAML file that describes it."""
    # Seeds
    root_path: str | None = None
    # Generic tests
    test_metadata: TestMetadata | None = None
    attached_node: str | None = None
    file_key_name: str | None = None
    """`SECTION.NAME`: the entry of its YAML file that declares it."""
    column_name: str | None = None
    # Sources
    source_name: str | None = None
    identifier: str | None = None
    loaded_at_field: str | None = None
    loaded_at_query: str | None = None
    freshness: Freshness | None = None

    @property
    def generic(self) -> str:
        """The name of the generic test that it uses, if it is such a test."""
        return self.test_metadata.name if self.test_metadata else ""

    @property
    def arguments(self) -> dict[str, Any]:
        """Those of a generic test."""
        return self.test_metadata.kwargs if self.test_metadata else {}


class Macro(Struct, frozen=True):
    unique_id: str
    name: str
    package_name: str
    macro_sql: str
    depends_on: DependsOn = DependsOn()


class Owner(Struct, frozen=True):
    name: str | None = None
    email: Names = None


class Group(Declared, frozen=True):
    owner: Owner = Owner()


class Exposure(Struct, frozen=True):
    name: str


class Fixture(Struct, frozen=True):
    input: str = ""
    rows: str | list[dict[str, Any]] | None = None


class UnitTest(Declared, frozen=True):
    given: list[Fixture]
    expect: Fixture
    description: str | None = None
    overrides: dict[str, dict[str, Any] | None] | None = None
    depends_on: DependsOn = DependsOn()
    """The tested model."""
    config: Config = Config()


class Metadata(Struct, frozen=True):
    dbt_schema_version: str
    dbt_version: str = ""
    project_name: str | None = None
    adapter_type: str | None = None
    invocation_id: str | None = None


class Manifest(Struct, frozen=True):
    """Every mapping is by `unique_id`. What is `Raw` is decoded by the code that translates it."""

    metadata: Metadata
    nodes: dict[str, Node]
    sources: dict[str, Node] = {}
    macros: dict[str, Macro] = {}
    groups: dict[str, Group] = {}
    exposures: dict[str, Exposure] = {}
    unit_tests: dict[str, UnitTest] = {}
    functions: dict[str, Node] = {}
    disabled: dict[str, Raw] | None = None
    semantic_models: dict[str, Raw] = {}
    metrics: dict[str, Raw] = {}
    saved_queries: dict[str, Raw] = {}

    def of_type(self, *resource_types: str) -> list[Node]:
        """Return the enabled nodes of some types, in an order that does not vary."""
        nodes = (self.nodes[id] for id in sorted(self.nodes))
        return [
            node
            for node in nodes
            if node.resource_type in resource_types and node.config.enabled is not False
        ]


class _Versioned(Struct):
    metadata: Metadata


def read_manifest(file: Path) -> Manifest:
    """Read a manifest, or say which dbt command writes one that can be read."""
    again = f"Run `{COMPILE}` in the dbt project"
    try:
        data = file.read_bytes().removeprefix(codecs.BOM_UTF8)
        metadata = msgspec.json.decode(data, type=_Versioned).metadata
        found = re.search(r"/manifest/v(\d+)\.json$", metadata.dbt_schema_version)
        if not (found and int(found[1]) in _SCHEMAS):
            raise ConfigError(
                f"{file} is of the unknown format {metadata.dbt_schema_version}, from dbt "
                f"{metadata.dbt_version}. {again}, with a dbt that writes manifest v12, as 1.8 "
                "and later do."
            )
        return msgspec.json.decode(data, type=Manifest)
    except FileNotFoundError:
        raise ConfigError(f"{file} does not exist. {again}.") from None
    except OSError as error:
        raise ConfigError(f"Cannot read {file}: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ConfigError(f"{file} is not a dbt manifest: {error}. {again}.") from None
