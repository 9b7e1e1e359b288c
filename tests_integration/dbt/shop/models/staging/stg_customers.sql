select id as customer_id, plan, country, 'a

b' as two_lines
from {{ source("shop", "customers") }}
