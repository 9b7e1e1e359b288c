{{ config(unique_key="event_day", incremental_strategy="delete+insert") }}
select cast(happened_at as date) as event_day, kind, count(*) as events
from {{ source("shop", "events") }}
{% if is_incremental() %}
where cast(happened_at as date) >= (select max(event_day) from {{ this }})
{% endif %}
group by 1, 2
