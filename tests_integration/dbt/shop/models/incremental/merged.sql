{{ config(unique_key="order_id", incremental_strategy="merge") }}
select * from {{ ref("stg_orders") }}
{% if is_incremental() %}
where updated_at >= (select {{ dbt.dateadd("day", -3, "max(updated_at)") }} from {{ this }})
{% endif %}
