select cast(sum(amount * (1 + vat)) as numeric(14, 2)) as total, fct_orders.country
from {{ ref("orders") }} join {{ ref("countries") }} on countries.code = country
group by 2
