select id, count(*) as versions, count(dbt_valid_to) as closed from {{ ref("order_history") }} group by id
