{% set first = first_value_of("select min(id) from raw.orders") if flags.WHICH == "build" else 0 %}
select {{ first }} as first_id
