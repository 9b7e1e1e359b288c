"""Marts on a semantic model, each beside the best SQL that we can write by hand."""

from dataclasses import dataclass

MODEL = """
source: products is db.table('SCHEMA.products') extend { primary_key: id }
source: items is db.table('SCHEMA.items') extend { primary_key: id; measure: units is quantity.sum() }
source: visits is db.table('SCHEMA.visits') extend { measure: spent is duration.sum() }
source: people is db.table('SCHEMA.users') extend { primary_key: id }
source: purchases is db.table('SCHEMA.purchases') extend {
  primary_key: id
  join_one: people with user_id
  join_one: products with product_id
  join_many: items on items.purchase_id = id
  measure: revenue is amount.sum()
}
source: users is people extend {
  join_many: purchases on purchases.user_id = id
  join_many: visits on visits.user_id = id
}
"""


def tables(users):
    """Return each table's SELECT. A user has 10 purchases of 3 items, and 20 visits, on average."""

    def rows(count, columns):
        return f"SELECT CAST(i AS INT) AS id, {columns} FROM range(1, {count + 1}) AS t(i)"

    def pick(count, salt):
        return f"CAST(hash(i, {salt}) % {count} AS INT)"

    return {
        "users": rows(
            users,
            f"'country ' || {pick(20, 1)} AS country, 'user' || i || '@example.com' AS email,"
            f" {pick(500, 2)} AS credit",
        ),
        "products": rows(500, f"'brand ' || {pick(12, 3)} AS brand, {pick(90, 4)} AS stock"),
        "purchases": rows(
            users * 10,
            f"1 + {pick(users, 5)} AS user_id, 1 + {pick(500, 6)} AS product_id,"
            f" 'channel ' || {pick(4, 7)} AS channel, 'status ' || {pick(3, 8)} AS status,"
            f" DATE '2024-01-01' + {pick(365, 9)} AS placed,"
            f" CAST({pick(10000, 10)} / 100.0 AS DECIMAL(10,2)) AS amount",
        ),
        "items": rows(
            users * 30, f"1 + {pick(users * 10, 11)} AS purchase_id, 1 + {pick(5, 12)} AS quantity"
        ),
        "visits": rows(
            users * 20,
            f"1 + {pick(users, 13)} AS user_id, 'page ' || {pick(8, 14)} AS page, {pick(600, 15)} AS duration",
        ),
    }


INDEXES = ["users (id)", "users (email)", "products (id)", "purchases (id)", "purchases (user_id)"]
INDEXES += ["items (purchase_id)", "visits (user_id)"]


@dataclass(frozen=True)
class Mart:
    """`by_hand` has several ways to write it, of which the fastest counts on each database."""

    name: str
    malloy: str
    by_hand: tuple[str, ...]


def _mart(name, malloy, *by_hand):
    return Mart(name, malloy, by_hand)


def _per_user(table, columns, where=""):
    return f"(SELECT user_id, {columns} FROM {table} {where} GROUP BY 1) {table[0]} ON {table[0]}.user_id = u.id"


BOUGHT = _per_user("purchases", "SUM(amount) AS revenue")
SEEN = _per_user("visits", "SUM(duration) AS spent")
BOTH = "COALESCE(SUM(revenue), 0), COALESCE(SUM(spent), 0)"
UNITS = (
    "(SELECT purchase_id, SUM(quantity) AS units FROM items GROUP BY 1) i ON i.purchase_id = p.id"
)
ONE_USER = "email = 'user7@example.com'"
WEB = "WHERE channel = 'channel 1'"
PAGE = "WHERE page = 'page 2'"
WEEK = "placed >= DATE '2024-03-01' AND placed < DATE '2024-03-08'"
FEW_USERS = "user_id IN (SELECT id FROM users WHERE country = 'country 3')"

MARTS = [
    _mart(
        "One branch",
        "users -> { group_by: country; aggregate: funds is credit.sum(), purchases.revenue }",
        f"SELECT country, SUM(credit), COALESCE(SUM(revenue), 0) FROM users u LEFT JOIN {BOUGHT} GROUP BY 1 ORDER BY 2 DESC",
    ),
    _mart(
        "Two branches",
        "users -> { group_by: country; aggregate: purchases.revenue, visits.spent }",
        f"SELECT country, {BOTH} FROM users u LEFT JOIN {BOUGHT} LEFT JOIN {SEEN} GROUP BY 1 ORDER BY 2 DESC",
    ),
    _mart(
        "Two branches, no groups",
        "users -> { aggregate: n is count(), purchases.revenue, visits.spent }",
        f"SELECT COUNT(*), {BOTH} FROM users u LEFT JOIN {BOUGHT} LEFT JOIN {SEEN}",
        "SELECT (SELECT COUNT(*) FROM users), (SELECT COALESCE(SUM(amount), 0) FROM purchases JOIN users u ON u.id = user_id),"
        " (SELECT COALESCE(SUM(duration), 0) FROM visits JOIN users u ON u.id = user_id)",
    ),
    _mart(
        "Two branches, a group for each user",
        "users -> { group_by: id, email; aggregate: purchases.revenue, visits.spent }",
        f"SELECT id, email, COALESCE(revenue, 0), COALESCE(spent, 0) FROM users u LEFT JOIN {BOUGHT} LEFT JOIN {SEEN} ORDER BY 3 DESC",
    ),
    _mart(
        "Counts of a branch",
        "users -> { group_by: country; aggregate: n is purchases.count(), purchases.revenue }",
        "SELECT country, COALESCE(SUM(n), 0), COALESCE(SUM(revenue), 0) FROM users u"
        f" LEFT JOIN {_per_user('purchases', 'COUNT(*) AS n, SUM(amount) AS revenue')} GROUP BY 1 ORDER BY 2 DESC",
        "SELECT country, COUNT(user_id), COALESCE(SUM(amount), 0) FROM users u LEFT JOIN purchases ON user_id = u.id GROUP BY 1 ORDER BY 2 DESC",
    ),
    _mart(
        "Averages",
        "users -> { group_by: country; aggregate: a is credit.avg(), b is purchases.amount.avg(), c is visits.duration.avg() }",
        "SELECT country, AVG(credit), 1e0 * SUM(p.s) / SUM(p.n), 1e0 * SUM(v.s) / SUM(v.n) FROM users u"
        f" LEFT JOIN {_per_user('purchases', 'SUM(amount) AS s, COUNT(amount) AS n')}"
        f" LEFT JOIN {_per_user('visits', 'SUM(duration) AS s, COUNT(duration) AS n')} GROUP BY 1 ORDER BY 2 DESC",
    ),
    _mart(
        "A chain",
        "users -> { group_by: country; aggregate: n is count(), purchases.revenue, purchases.items.units }",
        "SELECT country, COUNT(*), COALESCE(SUM(revenue), 0), COALESCE(SUM(units), 0) FROM users u LEFT JOIN"
        f" (SELECT user_id, SUM(amount) AS revenue, SUM(units) AS units FROM purchases p LEFT JOIN {UNITS} GROUP BY 1) p"
        " ON p.user_id = u.id GROUP BY 1 ORDER BY 2 DESC",
    ),
    _mart(
        "A chain beside a branch",
        "users -> { group_by: country; aggregate: purchases.items.units, visits.spent }",
        "SELECT country, COALESCE(SUM(units), 0), COALESCE(SUM(spent), 0) FROM users u LEFT JOIN"
        " (SELECT user_id, SUM(quantity) AS units FROM purchases p JOIN items ON purchase_id = p.id GROUP BY 1) p"
        f" ON p.user_id = u.id LEFT JOIN {SEEN} GROUP BY 1 ORDER BY 2 DESC",
    ),
    _mart(
        'A sum of the "one" side',
        "purchases -> { group_by: channel; aggregate: revenue, funds is people.credit.sum() }",
        "SELECT channel, SUM(revenue), SUM(credit) FROM (SELECT user_id, channel, SUM(amount) AS revenue FROM purchases GROUP BY 1, 2) p"
        " LEFT JOIN users u ON u.id = user_id GROUP BY 1 ORDER BY 2 DESC",
    ),
    _mart(
        'A "one" side and a "many" side',
        "purchases -> { group_by: products.brand; aggregate: revenue, stocked is products.stock.sum(), items.units }",
        "SELECT brand, SUM(revenue), SUM(stock), SUM(units) FROM (SELECT product_id, SUM(amount) AS revenue, SUM(units) AS units"
        f" FROM purchases p LEFT JOIN {UNITS} GROUP BY 1) p LEFT JOIN products r ON r.id = product_id GROUP BY 1 ORDER BY 2 DESC",
    ),
    _mart(
        "Grouped on a branch",
        "users -> { group_by: purchases.channel; aggregate: n is count(), purchases.revenue, visits.spent }",
        f"SELECT channel, COUNT(*), {BOTH} FROM users u LEFT JOIN (SELECT user_id, channel, SUM(amount) AS revenue"
        f" FROM purchases GROUP BY 1, 2) p ON p.user_id = u.id LEFT JOIN {SEEN} GROUP BY 1 ORDER BY 2 DESC",
    ),
    _mart(
        "Filtered on a branch",
        "users -> { where: purchases.amount > 50; group_by: country; aggregate: n is count(), purchases.revenue, visits.spent }",
        f"SELECT country, COUNT(*), {BOTH} FROM users u JOIN {_per_user('purchases', 'SUM(amount) AS revenue', 'WHERE amount > 50')}"
        f" LEFT JOIN {SEEN} GROUP BY 1 ORDER BY 2 DESC",
    ),
    _mart(
        "Filtered to one country",
        "users -> { where: country = 'country 3'; aggregate: purchases.revenue, visits.spent }",
        f"SELECT (SELECT COALESCE(SUM(amount), 0) FROM purchases WHERE {FEW_USERS}), (SELECT COALESCE(SUM(duration), 0) FROM visits WHERE {FEW_USERS})",
    ),
    _mart(
        "Filtered to one user",
        f"users -> {{ where: {ONE_USER}; group_by: id; aggregate: purchases.revenue, visits.spent }}",
        "SELECT id, (SELECT COALESCE(SUM(amount), 0) FROM purchases WHERE user_id = u.id),"
        f" (SELECT COALESCE(SUM(duration), 0) FROM visits WHERE user_id = u.id) FROM users u WHERE {ONE_USER}",
    ),
    _mart(
        "Filtered to one purchase",
        "users -> { where: purchases.id = 7; group_by: country; aggregate: funds is credit.sum(), visits.spent }",
        "SELECT country, credit, (SELECT COALESCE(SUM(duration), 0) FROM visits WHERE user_id = u.id)"
        " FROM users u JOIN purchases p ON p.user_id = u.id WHERE p.id = 7",
    ),
    _mart(
        "A distinct count",
        "users -> { group_by: country; aggregate: kinds is count(purchases.product_id), visits.spent }",
        "SELECT a.country, kinds, spent FROM (SELECT country, COUNT(DISTINCT product_id) AS kinds FROM users u"
        " LEFT JOIN purchases ON user_id = u.id GROUP BY 1) a JOIN (SELECT country, COALESCE(SUM(spent), 0) AS spent"
        f" FROM users u LEFT JOIN {SEEN} GROUP BY 1) b ON a.country IS NOT DISTINCT FROM b.country ORDER BY 2 DESC",
    ),
    _mart(
        "A distinct count for each user",
        "users -> { group_by: id; aggregate: kinds is count(purchases.product_id), visits.spent }",
        "SELECT id, COALESCE(kinds, 0), COALESCE(spent, 0) FROM users u"
        f" LEFT JOIN {_per_user('purchases', 'COUNT(DISTINCT product_id) AS kinds')} LEFT JOIN {SEEN} ORDER BY 2 DESC",
    ),
    _mart(
        "Filtered measures",
        "users -> { group_by: country; aggregate: web is purchases.revenue { where: purchases.channel = 'channel 1' },"
        " long is visits.count() { where: visits.duration > 300 } }",
        "SELECT country, COALESCE(SUM(web), 0), COALESCE(SUM(n), 0) FROM users u"
        f" LEFT JOIN {_per_user('purchases', 'SUM(amount) AS web', WEB)}"
        f" LEFT JOIN {_per_user('visits', 'COUNT(*) AS n', 'WHERE duration > 300')} GROUP BY 1 ORDER BY 2 DESC",
    ),
    _mart(
        "Extremes for each user",
        "users -> { group_by: id; aggregate: latest is max(purchases.placed), longest is max(visits.duration) }",
        f"SELECT id, latest, longest FROM users u LEFT JOIN {_per_user('purchases', 'MAX(placed) AS latest')}"
        f" LEFT JOIN {_per_user('visits', 'MAX(duration) AS longest')} ORDER BY 2 DESC",
    ),
    _mart(
        'Counts of two "one" sides',
        "purchases -> { group_by: channel; aggregate: revenue, buyers is people.count(), kinds is products.count() }",
        "SELECT channel, SUM(amount), COUNT(DISTINCT u.id), COUNT(DISTINCT r.id) FROM purchases LEFT JOIN users u ON u.id = user_id"
        " LEFT JOIN products r ON r.id = product_id GROUP BY 1 ORDER BY 2 DESC",
    ),
    _mart(
        'A count of the "one" side, by day',
        "purchases -> { group_by: placed; aggregate: revenue, buyers is people.count() }",
        "SELECT placed, SUM(amount), COUNT(DISTINCT u.id) FROM purchases LEFT JOIN users u ON u.id = user_id GROUP BY 1 ORDER BY 1 DESC",
    ),
    _mart(
        "A count beside one branch, filtered",
        "users -> { where: credit > 10; group_by: country; aggregate: n is count(), purchases.revenue }",
        f"SELECT country, COUNT(*), COALESCE(SUM(revenue), 0) FROM users u LEFT JOIN {BOUGHT} WHERE credit > 10 GROUP BY 1 ORDER BY 2 DESC",
    ),
    _mart(
        "A week of purchases, with items",
        "purchases -> { where: placed ? @2024-03-01 to @2024-03-08; group_by: placed, people.country; aggregate: revenue, items.units }",
        "SELECT placed, country, SUM(amount), COALESCE(SUM((SELECT SUM(quantity) FROM items WHERE purchase_id = p.id)), 0)"
        f" FROM purchases p LEFT JOIN users u ON u.id = user_id WHERE {WEEK} GROUP BY 1, 2 ORDER BY 1 DESC",
    ),
    _mart(
        "Grouped by a case on a branch",
        "users -> { group_by: size is pick 'large' when purchases.amount > 80 else 'small'; aggregate: funds is credit.sum(), purchases.revenue }",
        "SELECT COALESCE(size, 'small'), SUM(credit), COALESCE(SUM(revenue), 0) FROM users u LEFT JOIN (SELECT user_id,"
        " CASE WHEN amount > 80 THEN 'large' ELSE 'small' END AS size, SUM(amount) AS revenue FROM purchases GROUP BY 1, 2) p"
        " ON p.user_id = u.id GROUP BY 1 ORDER BY 2 DESC",
    ),
    _mart(
        "Shares of totals",
        "purchases -> { group_by: channel, status; aggregate: revenue, whole is all(revenue), part is all(revenue, channel) }",
        "SELECT channel, status, SUM(amount), SUM(SUM(amount)) OVER (), SUM(SUM(amount)) OVER (PARTITION BY channel)"
        " FROM purchases GROUP BY 1, 2 ORDER BY 3 DESC",
    ),
    _mart(
        "A total across two branches",
        "users -> { group_by: country; aggregate: purchases.revenue, visits.spent, whole is all(purchases.revenue) }",
        f"SELECT country, {BOTH}, SUM(SUM(revenue)) OVER () FROM users u LEFT JOIN {BOUGHT} LEFT JOIN {SEEN} GROUP BY 1 ORDER BY 2 DESC",
    ),
    _mart(
        "Three nests",
        "purchases -> { group_by: people.country; aggregate: revenue"
        + "".join(
            f"; nest: by_{k} is {{ group_by: k is {e}; aggregate: revenue }}"
            for k, e in [("channel", "channel"), ("status", "status"), ("brand", "products.brand")]
        )
        + " }",
        "WITH fine AS (SELECT country, channel, status, brand, SUM(amount) AS revenue FROM purchases LEFT JOIN users u ON u.id = user_id"
        " LEFT JOIN products r ON r.id = product_id GROUP BY 1, 2, 3, 4), sets AS (SELECT country, GROUPING(channel, status, brand) AS g,"
        " COALESCE(channel, status, brand) AS k, SUM(revenue) AS revenue FROM fine"
        " GROUP BY GROUPING SETS ((country, channel), (country, status), (country, brand)))"
        " SELECT country, SUM(revenue) FILTER (WHERE g = 3), "
        + ", ".join(
            f"ARRAY_AGG(RECORD ORDER BY revenue DESC) FILTER (WHERE g = {g})" for g in (3, 5, 6)
        )
        + " FROM sets GROUP BY 1 ORDER BY 2 DESC",
    ),
    _mart(
        "Nests with many groups",
        "purchases -> { group_by: channel; aggregate: revenue"
        + "".join(
            f"; nest: by_{e} is {{ group_by: k is {e}; aggregate: revenue; order_by: revenue desc, k; limit: 3 }}"
            for e in ("user_id", "product_id")
        )
        + " }",
        "WITH sets AS (SELECT channel, GROUPING(user_id, product_id) AS g, COALESCE(user_id, product_id) AS k, SUM(amount) AS revenue"
        " FROM purchases GROUP BY GROUPING SETS ((channel, user_id), (channel, product_id))),"
        " ranked AS (SELECT *, ROW_NUMBER() OVER (PARTITION BY channel, g ORDER BY revenue DESC, k) AS place FROM sets)"
        " SELECT channel, SUM(revenue) FILTER (WHERE g = 2), "
        + ", ".join(
            f"ARRAY_AGG(RECORD ORDER BY place) FILTER (WHERE g = {g} AND place <= 3)"
            for g in (1, 2)
        )
        + " FROM ranked GROUP BY 1 ORDER BY 2 DESC",
    ),
    _mart(
        "A total over many groups",
        "purchases -> { group_by: user_id, placed; aggregate: revenue, whole is all(revenue) }",
        "SELECT user_id, placed, SUM(amount), SUM(SUM(amount)) OVER () FROM purchases GROUP BY 1, 2 ORDER BY 2 DESC",
    ),
    _mart(
        "Filtered, a group for each email",
        "users -> { where: credit > 10; group_by: email; aggregate: purchases.revenue, visits.spent }",
        f"SELECT email, {BOTH} FROM users u LEFT JOIN {BOUGHT} LEFT JOIN {SEEN} WHERE credit > 10 GROUP BY 1 ORDER BY 2 DESC",
    ),
    _mart(
        "Counts alone of two branches",
        "users -> { group_by: country; aggregate: n is count(), bought is purchases.count(), seen is visits.count() }",
        f"SELECT country, COUNT(*), COALESCE(SUM(p.n), 0), COALESCE(SUM(v.n), 0) FROM users u LEFT JOIN {_per_user('purchases', 'COUNT(*) AS n')}"
        f" LEFT JOIN {_per_user('visits', 'COUNT(*) AS n')} GROUP BY 1 ORDER BY 2 DESC",
    ),
    _mart(
        "Grouped on two branches",
        "users -> { group_by: purchases.channel, visits.page; aggregate: n is count(), purchases.revenue, visits.spent }",
        f"SELECT channel, page, COUNT(*), {BOTH} FROM users u"
        " LEFT JOIN (SELECT user_id, channel, SUM(amount) AS revenue FROM purchases GROUP BY 1, 2) p ON p.user_id = u.id"
        " LEFT JOIN (SELECT user_id, page, SUM(duration) AS spent FROM visits GROUP BY 1, 2) v ON v.user_id = u.id GROUP BY 1, 2 ORDER BY 3 DESC",
    ),
    _mart(
        "Grouped on a branch's lookup",
        "users -> { group_by: purchases.products.brand; aggregate: n is count(), purchases.revenue }",
        "SELECT brand, COUNT(*), COALESCE(SUM(revenue), 0) FROM users u LEFT JOIN (SELECT user_id, brand, SUM(amount) AS revenue"
        " FROM purchases LEFT JOIN products r ON r.id = product_id GROUP BY 1, 2) p ON p.user_id = u.id GROUP BY 1 ORDER BY 2 DESC",
        "SELECT brand, COUNT(DISTINCT u.id), COALESCE(SUM(amount), 0) FROM users u LEFT JOIN purchases ON user_id = u.id"
        " LEFT JOIN products r ON r.id = product_id GROUP BY 1 ORDER BY 2 DESC",
    ),
    _mart(
        "Filtered on two branches",
        "users -> { where: purchases.channel = 'channel 1', visits.page = 'page 2'; group_by: country; aggregate: n is count(), purchases.revenue, visits.spent }",
        f"SELECT country, COUNT(*), {BOTH} FROM users u JOIN {_per_user('purchases', 'SUM(amount) AS revenue', WEB)}"
        f" JOIN {_per_user('visits', 'SUM(duration) AS spent', PAGE)} GROUP BY 1 ORDER BY 2 DESC",
    ),
    _mart(
        "A computed sum beside a branch",
        "users -> { group_by: country; aggregate: taxed is purchases.sum(purchases.amount * 2), visits.spent }",
        f"SELECT country, {BOTH} FROM users u LEFT JOIN {_per_user('purchases', 'SUM(amount * 2) AS revenue')} LEFT JOIN {SEEN} GROUP BY 1 ORDER BY 2 DESC",
    ),
    _mart(
        "The top ten users",
        "users -> { group_by: id; aggregate: purchases.revenue, visits.spent; having: visits.count() > 20; order_by: revenue desc, id; limit: 10 }",
        f"SELECT id, COALESCE(revenue, 0), spent FROM users u LEFT JOIN {BOUGHT}"
        f" JOIN {_per_user('visits', 'SUM(duration) AS spent, COUNT(*) AS n')} WHERE n > 20 ORDER BY 2 DESC, 1 LIMIT 10",
    ),
    _mart(
        "Months of purchases, with items",
        "purchases -> { group_by: m is month(placed), status; aggregate: n is count(), revenue, items.units }",
        f"SELECT EXTRACT(MONTH FROM placed), status, COUNT(*), SUM(amount), COALESCE(SUM(units), 0) FROM purchases p LEFT JOIN {UNITS} GROUP BY 1, 2 ORDER BY 3 DESC",
    ),
    _mart(
        "Filtered on a lookup, with items",
        "purchases -> { where: products.brand = 'brand 3'; group_by: channel; aggregate: revenue, items.units }",
        f"SELECT channel, SUM(amount), COALESCE(SUM(units), 0) FROM purchases p JOIN products r ON r.id = product_id LEFT JOIN {UNITS}"
        " WHERE brand = 'brand 3' GROUP BY 1 ORDER BY 2 DESC",
        "WITH kept AS (SELECT p.id, channel, amount FROM purchases p JOIN products r ON r.id = product_id WHERE brand = 'brand 3')"
        " SELECT a.channel, revenue, COALESCE(units, 0) FROM (SELECT channel, SUM(amount) AS revenue FROM kept GROUP BY 1) a LEFT JOIN"
        " (SELECT channel, SUM(quantity) AS units FROM kept JOIN items ON purchase_id = kept.id GROUP BY 1) b ON a.channel IS NOT DISTINCT FROM b.channel ORDER BY 2 DESC",
    ),
    _mart(
        "Filtered on the source and a branch",
        "users -> { where: credit > 250, purchases.channel = 'channel 1'; group_by: country; aggregate: n is count(), purchases.revenue, visits.spent }",
        f"SELECT country, COUNT(*), {BOTH} FROM users u JOIN {_per_user('purchases', 'SUM(amount) AS revenue', WEB)}"
        f" LEFT JOIN {SEEN} WHERE credit > 250 GROUP BY 1 ORDER BY 2 DESC",
    ),
]
