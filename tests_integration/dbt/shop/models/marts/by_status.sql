select status, sum(amount) as total, count(customer_id) as customers
from {{ ref("stg_orders") }}
where amount >= {{ var("minimum") }}
group by status
