with stg_customers as (

    select * from {{ ref("stg_customers") }} where plan <> 'test'

)

select o.order_id, o.customer_id, o.updated_at, o.amount, stg_customers.country, everyone.plan
from {{ ref("big_orders") }} as o
left join stg_customers on stg_customers.customer_id = o.customer_id
left join {{ ref("stg_customers") }} as everyone on everyone.customer_id = o.customer_id
