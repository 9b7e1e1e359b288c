select * from {{ ref("orders") }} join {{ ref("stg_customers") }} using (customer_id) where amount = 0
