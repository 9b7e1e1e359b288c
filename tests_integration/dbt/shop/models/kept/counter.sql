{{ config(materialized="incremental", unique_key="n", full_refresh=false) }}
select 1 {% if is_incremental() %} + (select max(n) from {{ this }}) {% endif %} as n
