"""What the Jinja of a node can reach, through macros and variables. Nothing here renders it."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, reduce
from typing import Any

from jinja2 import Environment, TemplateSyntaxError

from dagster_malloy.dbt_import.manifest import Manifest, Node
from malloy_core.project.graph import in_order

_QUERIES = {"run_query", "statement", "load_result", "adapter.execute"}
_CLOCK = {"run_started_at", "datetime.now", "datetime.utcnow", "datetime.today", "date.today"}
_NOW = {"now", "utcnow", "today"}
_COLUMN_LISTS = {"get_columns_in_relation", "get_columns_in_query", "get_column_schema_from_query"}
_LOOKUPS = {"get_relation", "load_relation", "load_cached_relation", "graph.nodes", "graph.sources"}
_COMMAND = {"flags.WHICH", "flags.FULL_REFRESH", "should_full_refresh", "invocation_args_dict"}
_LOGIN = "user host account path keyfile settings config_options attach secrets plugins remote"
_SECRETS = ("env_var", *(f"target.{setting}" for setting in _LOGIN.split()))
_SCHEMA = {"target.schema", "target.dataset"}
_DATABASE = {"target.database", "target.dbname", "target.catalog", "target.project"}
_PLACE = re.compile(r"config:\w*(schema|database)|get_relation:.*")
"""The arguments that only say where a table is, such as a snapshot's `target_schema`."""
_NAMING = re.compile(r"(?:target_)?(?:database|schema)|alias|identifier")
"""The settings that a table's own name is made from."""
_NAMING_MACROS = "{{ generate_database_name, generate_schema_name, generate_alias_name }}"
_NAMING_ARGUMENTS = re.compile(f"config:(?:{_NAMING.pattern})")
_OPAQUE = {*_COLUMN_LISTS, *_LOOKUPS, "is_incremental"}
"""dbt's own macros whose queries read only the catalog."""
_ANY_VARIABLE = "*"
_LEXER = Environment()


@dataclass(frozen=True)
class Reach:
    """The words of some templates, and of all that they call."""

    words: frozenset[str] = frozenset()
    """Each name, and each pair of names with a dot between."""
    variables: frozenset[str] = frozenset()
    environment: frozenset[str] = frozenset()
    """The names that it gives to `env_var`, where they are literal."""
    macros: frozenset[str] = frozenset()
    """For one template, the ids of the macros that dbt lists as called by it."""

    def __or__(self, other: "Reach") -> "Reach":
        return Reach(
            self.words | other.words,
            self.variables | other.variables,
            self.environment | other.environment,
        )

    @property
    def secret(self) -> str:
        """What it reads that may be a secret. A profile's values often come from `env_var`."""
        return next((word for word in _SECRETS if word in self.words), "")

    @property
    def frozen_values(self) -> list[str]:
        """Where it took values from that would be others on another day, or in another target."""
        sources = {
            "run_query": _QUERIES,
            "the clock": _CLOCK,
            "target.name": {"target.name", "target.profile_name"},
            "target.schema": _SCHEMA,
            "target.database": _DATABASE,
            "invocation_id": {"invocation_id"},
        }
        return [source for source, words in sources.items() if words & self.words]

    @property
    def reads_clock(self) -> bool:
        return bool(_CLOCK & self.words)

    @property
    def lists_columns(self) -> bool:
        return bool(_COLUMN_LISTS & self.words)

    @property
    def looks_up_tables(self) -> bool:
        return bool(_LOOKUPS & self.words)

    @property
    def reads_settings(self) -> bool:
        """Whether it can read the rendered descriptions and settings of other nodes."""
        return "graph" in self.words and bool({"description", "meta", "tags"} & self.words)

    @property
    def asks_for_command(self) -> bool:
        """Whether it can tell `dbt compile` from `dbt run`."""
        return bool(_COMMAND & self.words)

    @property
    def is_incremental(self) -> bool:
        return "is_incremental" in self.words

    @property
    def named_variables(self) -> list[str]:
        return sorted(self.variables - {_ANY_VARIABLE})


@cache
def words_of(template: str, arguments: re.Pattern[str] | None = None) -> Reach:
    """Return what one template names, outside its comments and its SQL, or in some `arguments`."""
    try:
        lexed = _LEXER.lex(template)
        tokens = [(kind, text) for _, kind, text in lexed if kind in ("name", "string", "operator")]
    except TemplateSyntaxError:  # Such as a description with a stray brace.
        return Reach(frozenset(re.findall(r"\w+", template)))
    words, variables, environment = set(), set(), set()
    texts = [text for _, text in tokens] + [""] * 4
    aliases: dict[str, str] = {}
    in_places = set(_within(texts, _PLACE))
    wanted = set(_within(texts, arguments)) if arguments else range(len(tokens))
    for index, (kind, text) in (each for each in enumerate(tokens) if each[0] in wanted):
        first, second, third, fourth = texts[index + 1 : index + 5]
        if kind == "string" and re.search(r"env_var(\(|.$)", text):
            words.add("env_var")
        elif kind == "name":
            words.add(text)
            if (first, second) == ("=", "target") and third not in (".", "["):
                aliases[text] = second
            if first in (".", "["):
                member = fourth if (second, third) == ("get", "(") else second
                pair = f"{aliases.get(text, text)}.{member.strip(chr(34) + chr(39))}"
                if not (index in in_places and pair in _SCHEMA | _DATABASE):
                    words.add(pair)
            is_literal = second.startswith(("'", '"')) and third in ",)"
            if text == "var" and first == "(":
                variables.add(second[1:-1] if is_literal else _ANY_VARIABLE)
            if text == "env_var" and first == "(" and is_literal:
                environment.add(second[1:-1])
    if "modules.datetime" in words and words & _NOW:  # It may be called under another name.
        words.add("datetime.now")
    return Reach(frozenset(words), frozenset(variables), frozenset(environment))


def _within(texts: list[str], arguments: re.Pattern[str]) -> Iterator[int]:
    """Yield the index of each token that is within some arguments, given as `function:keyword`."""
    calls: list[str] = []  # For each open parenthesis, `function:keyword`.
    for index, text in enumerate(texts):
        if text == "(":
            calls.append(f"{texts[index - 1]}:")
        elif calls and text == ")":
            calls.pop()
        elif calls and text == "=":
            calls[-1] = f"{calls[-1].partition(':')[0]}:{texts[index - 1]}"
        elif any(map(arguments.fullmatch, calls)):
            yield index


def texts_in(value: Any) -> Iterator[str]:
    """Yield each text in a value from YAML, keys included. An alias is followed once."""
    waiting, seen = [value], set()
    while waiting:
        if isinstance(item := waiting.pop(), str):
            yield item
        elif isinstance(item, dict | list) and id(item) not in seen:
            seen.add(id(item))
            waiting += [*item, *item.values()] if isinstance(item, dict) else item


def _templates_in(value: Any) -> list[Reach]:
    return [words_of(text) for text in texts_in(value) if "{" in text]


class Templates:
    """The macros and variables of a project. `variables` has each value that a name is given."""

    def __init__(self, manifest: Manifest, variables: Mapping[str, list[Any]]) -> None:
        self._macros, self._variables = manifest.macros, variables
        self._adapter = manifest.metadata.adapter_type
        self._built_in = ("dbt", f"dbt_{self._adapter}", "dbt_postgres")
        self._named: dict[str, list[str]] = {}
        for macro in manifest.macros.values():
            if macro.package_name not in self._built_in:
                self._named.setdefault(macro.name, []).append(macro.unique_id)
        self._used_by = cache(self._uses)

    def of_node(self, node: Node, declarations: Any) -> Reach:
        """Return what went into a node's compiled SQL. Its hooks did not."""
        templates = [node.raw_code or ""]
        if node.test_metadata:
            given = [node.arguments, node.unrendered_config, node.config.where, declarations]
            # dbt puts the braces around an argument such as `ref('orders')` itself.
            templates += (re.sub(r"^\s*\w+\(.*\)\s*$", r"{{\g<0>}}", t) for t in texts_in(given))
        hooks = " ".join(hook.sql for hook in node.config.pre_hook + node.config.post_hook)
        in_hooks = words_of(hooks).words - words_of(templates[0]).words
        called = (id for id in node.depends_on.macros if id.rpartition(".")[2] not in in_hooks)
        return self._from([*map(words_of, templates), *map(self._of_macro, called)])

    def of_name(self, node: Node, declarations: list[dict[str, Any]]) -> Reach:
        """Return what went into the database, schema and name of a node's table."""
        versions = (each for entry in declarations for each in entry.get("versions") or ())
        entries = declarations + [each for each in versions if each.get("v") == node.version]
        given = [node.unrendered_config, *entries, *(entry.get("config") for entry in entries)]
        settings = (pair for each in given if isinstance(each, dict) for pair in each.items())
        values = [value for name, value in settings if _NAMING.fullmatch(str(name))]
        values += [] if node.source_name else [_NAMING_MACROS]
        in_sql = words_of(node.raw_code or "", _NAMING_ARGUMENTS)
        return self._from([in_sql, *_templates_in(values)])

    def of_value(self, value: Any) -> Reach:
        """Return what the texts in a value from YAML reach."""
        return self._from(_templates_in(value))

    def _from(self, starts: Iterable[Reach]) -> Reach:
        return reduce(Reach.__or__, in_order(starts, self._used_by), Reach())

    def _uses(self, template: Reach) -> list[Reach]:
        """Return the macros that one template uses, and the values of its variables."""
        # dbt lists the macros that a template calls, but not those that it only names.
        prefixes = ("", "default__", f"{self._adapter}__")
        names = (prefix + word for word in template.words for prefix in prefixes)
        ids = [*template.macros, *(id for name in names for id in self._named.get(name, ()))]
        variables = self._variables if _ANY_VARIABLE in template.variables else template.variables
        return [*map(self._of_macro, ids), *_templates_in([*map(self._variables.get, variables)])]

    def _of_macro(self, id: str) -> Reach:
        if (macro := self._macros.get(id)) is None:
            return Reach()
        if macro.package_name in self._built_in and macro.name in _OPAQUE | _QUERIES:
            return Reach(frozenset([macro.name]))
        return replace(words_of(macro.macro_sql), macros=frozenset(macro.depends_on.macros))
