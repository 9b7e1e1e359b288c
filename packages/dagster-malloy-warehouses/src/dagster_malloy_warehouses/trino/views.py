"""What in a view would depend on a reader's time zone."""

from sqlglot import exp
from sqlglot.optimizer.scope import Scope

from dagster_malloy_warehouses.build.view_safety import Finder

_ZONE_OF_SESSION = ("current_timezone", "from_iso8601_timestamp", "parse_datetime")


class TrinoFinder(Finder):
    """Unlike Postgres, Trino takes a plain timestamp before AT TIME ZONE to be in the session's."""

    def _is_local(self, node: exp.Expr, scope: Scope) -> bool:
        if isinstance(node, exp.TimeToUnix) or self._sets_zone(node):
            return not self._is_instant(next(node.iter_expressions()), scope)
        if isinstance(node, exp.UnixToTime):
            return not node.args.get("zone")
        return self._function(node) in _ZONE_OF_SESSION or super()._is_local(node, scope)

    def _is_instant(self, node: exp.Expr, scope: Scope) -> bool:
        converts = self._sets_zone(node) or self._function(node) == "with_timezone"
        return converts or super()._is_instant(node, scope)

    def _is_kept(self, node: exp.Expr, scope: Scope) -> bool:
        parent = node.parent
        # Once an instant's zone is set, casts and date functions use that zone.
        if self._sets_zone(node) and isinstance(
            parent, exp.Cast | exp.Extract | exp.TimestampTrunc
        ):
            return True
        if parent and (self._sets_zone(parent) or isinstance(parent, exp.TimeToUnix)):
            return True
        return super()._is_kept(node, scope)

    def _sets_zone(self, node: exp.Expr) -> bool:
        return isinstance(node, exp.AtTimeZone) or self._function(node) == "at_timezone"
