{{ config(materialized="incremental", unique_key="id") }}
select * from {{ source("shop", "events") }}
{% if is_incremental() %} where id not in (select id from {{ this }}) {% endif %}
