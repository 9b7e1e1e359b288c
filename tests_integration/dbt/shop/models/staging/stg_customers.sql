select id as customer_id, plan, country, 'a

b' as two_lines, current_date > date '2024-01-01' as is_later
from {{ source("shop", "customers") }}
