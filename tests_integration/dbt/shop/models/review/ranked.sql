{{ config(materialized="incremental", unique_key="id") }}
select id, max(id) over (partition by kind) > 0 as is_known from {{ source("shop", "events") }}
{% if is_incremental() %} where id > (select max(id) from {{ this }}) {% endif %}
