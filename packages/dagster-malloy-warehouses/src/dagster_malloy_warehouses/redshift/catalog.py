"""Redshift's views, grants and policies."""

import json
import re
from collections.abc import Collection
from itertools import chain, islice

from dagster_malloy_warehouses.adapter.writer import require_nothing_lost
from dagster_malloy_warehouses.libpq.catalog import Grant
from dagster_malloy_warehouses.redshift.connection import RedshiftConnection
from dagster_malloy_warehouses.relations import Target
from malloy_core.errors import DatabaseError

_GRANTEES = {"user": "{}", "role": "ROLE {}", "group": "GROUP {}", "public": "PUBLIC"}
_LETTERS = {"r": "SELECT", "a": "INSERT", "w": "UPDATE", "d": "DELETE", "x": "REFERENCES"}
_NO_POLICIES = "dagster_malloy_no_policies"
"""An empty group. Only a superuser, who sees all policies, can create it, and anyone can see it."""
_ACL_ITEM = re.compile(r'(?:(group|role) )?(?:"((?:[^"]|"")*)"|([^=]*))=([^/]*)/.*')


class RedshiftCatalog(RedshiftConnection):
    """Reads the system views, of which Redshift shows an ordinary user only a part."""

    privileges = tuple(name.lower() for name in _LETTERS.values())

    def kind_of(self, target: Target) -> str | None:
        existing = self.inspect(target)
        return existing.kind if existing else None

    def hides_rows(self, target: Target) -> bool:
        """Tell whether row-level security applies to us, so that DELETE would miss rows."""
        plan = self.execute(f"EXPLAIN SELECT * FROM {self.relation(target)}")
        return any("RLS SecureScan" in line for (line,) in plan)

    def _view_definitions(self, paths: Collection[str]) -> dict[str, str]:
        # Not pg_depend, which has nothing on a late-binding view.
        homes = self._homes() if paths else []
        meant = {p: [*filter(None, (self._target_in(p, home) for home in homes))] for p in paths}
        views = dict.fromkeys(chain(*meant.values()))
        named = " OR ".join(self._is_target(view, "schemaname", "viewname") for view in views)
        listing = f"SELECT schemaname, viewname, definition FROM pg_catalog.pg_views WHERE {named}"
        found = (
            {(schema, name): sql for schema, name, sql in self.execute(listing)} if named else {}
        )
        return {
            path: sql
            for path, targets in meant.items()
            for target in reversed(targets)  # The first on the search path wins.
            if (sql := found.get((target.schema, target.name)))
        }

    def _tables_meant(self, path: str, name: str) -> list[str]:
        # pg_views leaves out a table's schema only if the session's search path finds it first.
        meant = [*dict.fromkeys(filter(None, (self._target_in(name, h) for h in self._homes())))]
        found = filter(self.inspect, meant) if len(meant) > 1 else meant
        return [*map(self.relation, islice(found, 1))]

    def _homes(self) -> list[Target]:
        database = self.default_database()
        return [Target("", schema, database) for schema in self.search_path() or [""]]

    def possible_views(self, paths: Collection[str]) -> Collection[str]:
        return self._view_definitions(paths).keys()

    def has_policy(self, path: str) -> bool:
        target = self._target_in(path)
        return bool(target and (self.hides_rows(target) or self.masked_columns(target)))

    def before_drop(self, target: Target) -> None:
        if self._sees_policies():
            where = self._is_target(target, "relschema", "relname")
            secured = self.execute(f"SELECT 1 FROM svv_rls_relation WHERE is_rls_on AND {where}")
            lost = ["row-level security"] * bool(secured)
            lost += ["masking policy"] * bool(self.masked_columns(target))
            require_nothing_lost(target, lost, "it has to be dropped and made anew")
        else:
            self.require_unshared(target, f'The {self.kind_of(target)} "{target}"', "drop it first")

    def require_unshared(self, target: Target, what: str, by_hand: str) -> None:
        """Refuse to make something anew that others can read, if it may have policies unseen."""
        declared = f"SELECT 1 FROM pg_catalog.pg_group WHERE groname = '{_NO_POLICIES}'"
        if self.grants(target) and not (self.execute(declared) or self._sees_policies()):
            raise DatabaseError(
                f"{what} has to be made anew, and others can read it. This user cannot see whether "
                "it has policies, which would be lost. Nothing was changed. If you use no masking "
                f"or row-level security, have a superuser run CREATE GROUP {_NO_POLICIES}, once. "
                f"Otherwise grant the user the role sys:secadmin, or {by_hand}."
            )

    def _sees_policies(self) -> bool:
        if self.execute(
            "SELECT 1 FROM pg_catalog.pg_user WHERE usename = current_user AND usesuper"
        ):
            return True
        # USER_IS_MEMBER_OF raises for a user who has no access to the role, and ends the build.
        own = self.execute("SELECT role_name FROM svv_user_grants WHERE user_name = current_user")
        grants = self.execute("SELECT role_name, granted_role_name FROM svv_role_grants")
        roles = {role for (role,) in own}
        while more := {granted for role, granted in grants if role in roles} - roles:
            roles |= more
        return "sys:secadmin" in roles

    def masked_columns(self, target: Target) -> set[str]:
        where = self._is_target(target, "schema_name", "table_name")
        rows = self.execute(f"SELECT output_columns FROM svv_attached_masking_policy WHERE {where}")
        return {name.partition(".")[0] for (names,) in rows for name in json.loads(names)}

    def grants(self, target: Target) -> set[Grant]:
        listed = "privilege_type, identity_type, identity_name"
        where = self._is_target(target, "namespace_name", "relation_name")
        rows = self.execute(
            f"SELECT {listed}, admin_option, '' FROM svv_relation_privileges WHERE {where}"
        ) + self.execute(
            f"SELECT {listed}, FALSE, column_name FROM svv_column_privileges WHERE {where}"
        )
        return self._listed_grants(target) | {
            Grant(privilege, _GRANTEES[kind].format(self.quote(name)), grantable, column)
            for privilege, kind, name, grantable, column in rows
        }

    def _listed_grants(self, target: Target) -> set[Grant]:
        """Return the grants in pg_class, which has those to users that the system views hide."""
        [(listed, owner)] = self.execute(
            "SELECT array_to_string(c.relacl, chr(10)), pg_get_userbyid(c.relowner) "
            + self.catalog_entry(target)
        )
        grants = set()
        for kind, quoted, bare, letters in _ACL_ITEM.findall(listed or ""):
            name = quoted.replace('""', '"') or bare.strip()
            who = _GRANTEES[kind or ("user" if name else "public")].format(self.quote(name))
            grants |= {
                Grant(privilege, who, f"{letter}*" in letters)
                for letter, privilege in _LETTERS.items()
                if letter in letters and (kind or name != owner)
            }
        return grants

    def grantee(self, role: str) -> str:
        name = self.stored_name(role)
        if name == "public":
            return "PUBLIC"
        for kind, catalog in (
            ("user", "pg_user WHERE usename"),
            ("group", "pg_group WHERE groname"),
        ):
            if self.execute(f"SELECT 1 FROM pg_catalog.{catalog} = {self.literal(name)}"):
                return _GRANTEES[kind].format(self.quote(name))
        # We may not be able to see a role. If it is missing, the GRANT undoes the build.
        return _GRANTEES["role"].format(self.quote(name))

    def _keys(self, target: Target) -> dict[str, list[str]]:
        rows = self.execute(
            "SELECT column_name, sortkey, distkey FROM svv_redshift_columns"
            " WHERE database_name = current_database()"
            f" AND {self._is_target(target, 'schema_name', 'table_name')} ORDER BY ABS(sortkey)"
        )
        return {
            "sort": [name for name, position, _ in rows if position],
            "distribution": [name for name, _, distributes in rows if distributes],
        }
