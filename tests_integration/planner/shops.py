"""A random shop: its rows, a source with rollups, sources that extend it, and queries on them."""

TABLES = {
    "raw_orders": "id INTEGER, user_id INTEGER, placed TIMESTAMP, shipped DATE, kind VARCHAR(8),"
    " status VARCHAR(8), amount DECIMAL(10,2), units INTEGER, weight DOUBLE PRECISION",
    "raw_users": "id INTEGER, region VARCHAR(8), credit INTEGER",
    "raw_items": "id INTEGER, order_id INTEGER, color VARCHAR(8), price BIGINT",
}
# Weeks that span two months or years, and days on which the zones below change their clocks.
DAYS = "2023-12-31 2024-01-01 2024-01-31 2024-02-01 2024-03-10 2024-03-31 2024-04-01 2018-11-04"
TIMES = "00:00:00 02:45:00 04:59:59 07:00:00 18:15:00 18:45:00 23:59:59"
ZONES = ["America/New_York", "Asia/Kolkata", "America/Sao_Paulo"]
DIMENSIONS = {
    "at_hour": "placed.hour",
    "at_day": "placed.day",
    "at_week": "placed.week",
    "at_month": "placed.month",
    "ship_month": "shipped.month",
    "region": "users.region",
    "color": "items.color",
    "is_big": "amount > $LEAST and units > 0",
    "size": "pick 'few' when units < 2 else 'many'",
}
MEASURES = {
    "revenue": "amount.sum()",
    "n": "count()",
    "mean": "units.avg()",
    "heft": "weight.sum()",
    "lowest": "amount.min()",
    "latest": "max(placed)",
    "buyers": "count(user_id)",
    "paid": "amount.sum() { where: status = 'paid' }",
    "basket": "units.sum() / nullif(count(), 0)",
    "credit": "users.credit.sum()",
    "listed": "items.price.sum()",
}
TIMES_OF = {
    "placed": "placed.hour, placed.day, placed.week, placed.month, placed.quarter, placed.year, "
    "placed::date, hour(placed), day_of_week(placed), week(placed), month(placed), year(placed), "
    "placed.day + 5 hours, placed.month + 1 month, placed.hour + 1 day, at_day.month, "
    "at_week.month, at_month.year",
    "shipped": "shipped.week, shipped.month, shipped.year, quarter(shipped), ship_month.year",
}
GROUPS = {
    **dict.fromkeys(["at_hour", "at_day", "at_week", "at_month"], TIMES_OF["placed"]),
    **dict.fromkeys(["shipped", "ship_month"], TIMES_OF["shipped"]),
    "kind": "upper(kind), kind ?? 'x', length(kind) * 2",
    "region": "users.region, region = 'n'",
    "is_big": "not is_big",
}
_SINCE = ["placed >= @2024-02-01", "placed ? @2024-03", "placed < @2024-03-10 07:00:00"]
FILTERS = {
    **{name: [*_SINCE, f"{name} > @2024-01-15"] for name in DIMENSIONS if name[:3] == "at_"},
    "shipped": ["shipped ? @2024", "shipped is null"],
    "ship_month": ["shipped >= @2024-02-01", "shipped < @2024-03-10"],
    "kind": ["kind = $KIND", "kind != 'a'", "kind ? 'a' | 'b'", "kind = 'none'", "kind ~ 'a%'"],
    "status": ["status = 'paid'", "status is null"],
    "region": ["region = 'n'", "users.region is not null"],
    "color": ["color = 'red'"],
    "is_big": ["is_big", "not is_big"],
    "size": ["size = 'few'"],
}
EXTENSIONS = [
    "where: kind = 'a'",
    "where: units > 1",
    "rename: old_kind is kind; dimension: kind is status",
    "rename: old_amount is amount; dimension: amount is old_amount * 2",
    "rename: old_revenue is revenue; measure: revenue is units.sum()",
    *(f"timezone: '{zone}'" for zone in ZONES[:2]),
    "join_one: same is users inner on same.id = user_id; where: same.credit > 1",
]
EDITS = [
    ("revenue is amount.sum()", "revenue is amount.sum() { where: units > 0 }"),
    ("units < 2", "units < 1"),
    ("primary_key: id\n", "primary_key: id\n  where: id > 3\n"),
    ("-> { select: * }", "-> { select: *; where: id != 5 }"),
    ("users on users.id = user_id", "users on users.id = units"),
    ("users on users.id", "users inner on users.id"),
]


def rows(random, table, ids):
    """Return a statement that adds rows with these ids."""

    def any_of(values):
        return "NULL" if random.random() < 0.12 else random.choice(values.split(","))

    def order():
        times = ",".join(f"TIMESTAMP '{d} {t}'" for d in DAYS.split() for t in TIMES.split())
        days = ",".join(f"DATE '{day}'" for day in DAYS.split())
        texts = "'a','b','ab'", "'paid','open'"
        return "1,2,3,9", times, days, *texts, "0.10,19.99,-3.07,250", "0,1,2,5", "0.25,1.5,-8.0"

    columns = {
        "raw_orders": order(),
        "raw_users": ("'n','s'", "1,20,300"),
        "raw_items": ("1,2,3,4,5,6,7", "'red','blue'", "1,10,100"),
    }[table]
    values = (f"({id_}, {', '.join(map(any_of, columns))})" for id_ in ids)
    return f"INSERT INTO SCHEMA.{table} VALUES {', '.join(values)}"


class Shop:
    def __init__(self, random, *, on_raw):
        """`on_raw` puts the source on a raw table, where a rollup holds only in its own run."""
        self.random, self._on_raw, self._names = random, on_raw, iter(range(10**6))
        self._zone = random.choice([None, None, None, *ZONES])
        self._has_view = random.random() < 0.3
        times = ["at_hour", "at_day", "at_day", "at_week", "at_month", "shipped", "ship_month"]
        others = ["kind", "kind", "status", "region", "color", "is_big", "size"]
        self.rollups = {}
        for time in random.sample(times, 3):
            grain = frozenset([time, *random.sample(others, random.choice([1, 2, 2, 3]))])
            # Where joins repeat rows, one rollup can tell apart those of one source.
            repeats = "color" in grain or random.random() < 0.2
            apart = (
                ["credit", "buyers"] if repeats else ["listed", random.choice(["credit", "buyers"])]
            )
            self.rollups[grain] = random.sample([m for m in MEASURES if m not in apart], 6)

    def _chance(self, probability):
        return self.random.random() < probability

    def sources(self):
        stored = [
            f"query: {n[4:]}_table is db.table('SCHEMA.{n}') -> {{ select: * }}" for n in TABLES
        ]
        view = "#(dagster) materialize=view\nquery: orders_view is orders_table -> { select: * }"
        start = "orders_view" if self._has_view else "orders_table"
        start = "db.table('SCHEMA.raw_orders')" if self._on_raw else start
        lines = [
            "##! experimental { givens join_types }",
            "given: LEAST :: number is 5, KIND :: string is 'a'",
            *stored,
            view,
            "source: users is users_table extend { primary_key: id }",
            "source: items is items_table extend { primary_key: id }",
            f"source: orders is {start} extend {{\n  primary_key: id",
            *[f"  timezone: '{self._zone}'"] * bool(self._zone),
            "  join_one: users on users.id = user_id",
            "  join_many: items on items.order_id = id",
            *(f"  dimension: {name} is {text}" for name, text in DIMENSIONS.items()),
        ]
        for name, text in MEASURES.items():
            grains = (sorted(grain) for grain, names in self.rollups.items() if name in names)
            lines += (f'  #@ preaggregate grain="{", ".join(grain)}"' for grain in grains)
            lines.append(f"  measure: {name} is {text}")
        extended = (
            f"source: orders{at} is orders extend {{ {x} }}" for at, x in enumerate(EXTENSIONS)
        )
        return "\n".join([*lines, "}", *extended, ""])

    def query(self):
        """Return a query that some rollup covers, or nearly does."""
        random = self.random
        grain, measures = random.choice(list(self.rollups.items()))
        source = f"orders{random.randrange(len(EXTENSIONS))}" if self._chance(0.25) else "orders"
        zone = f"timezone: '{random.choice(ZONES)}'; " * self._chance(0.1)
        return f"{source} -> {{ {zone}{self._level(sorted(grain), measures, 0)} }}"

    def _level(self, grain, measures, depth):
        random = self.random
        near = [*grain * 6, *FILTERS]
        chosen = random.sample(near, random.choice([0, 1, 1, 2]))
        groups = [random.choice([n, random.choice(GROUPS.get(n, n).split(", "))]) for n in chosen]
        groups = {
            f"g{next(self._names)}": text for text in (grain if self._chance(0.15) else groups)
        }

        def condition():
            return random.choice(FILTERS[random.choice(near)])

        def measure():
            name = random.choice([*measures * 8, *MEASURES])
            forms = [name] * 6 + [f"{name} {{ where: {condition()} }}", f"all({name})"]
            forms += [f"all({name}, {next(iter(groups))})"] if groups and not depth else []
            forms += [f"{name} + n"] if name != "latest" and "n" in measures else []
            return random.choice([*forms, f"max({random.choice(grain).replace('is_big', 'kind')})"])

        lines = [f"where: {condition()}" for _ in range(random.choice([0, 0, 1, 1, 2]))]
        lines += [f"group_by: {name} is {text}" for name, text in groups.items()]
        lines += [
            f"aggregate: m{next(self._names)} is {measure()}" for _ in range(random.randint(1, 2))
        ]
        if depth < 2 and self._chance(0.2):
            lines.append(
                f"nest: n{next(self._names)} is {{ {self._level(grain, measures, depth + 1)} }}"
            )
        lines += ["having: n > 1"] * bool(groups and "n" in measures and self._chance(0.1))
        lines += [f"order_by: {', '.join(groups)}"] if groups else []
        return "; ".join(lines + ["limit: 2"] * bool(groups and not depth and self._chance(0.1)))
