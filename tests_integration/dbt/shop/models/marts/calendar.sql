select date '2024-01-01' as date_day, owner from {{ ref("dbt_utils", "calendar") }}
