-- Amounts are in euros.
select
    id as order_id,
    {% for name in ["customer_id", "status", "updated_at"] %}
    {{ name }},
    {% endfor %}

    {{ euros("cents") | trim }} as amount
from {{ source("shop", "orders") }}
