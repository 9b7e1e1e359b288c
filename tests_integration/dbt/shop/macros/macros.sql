{% macro euros(cents) %}
    cast({{ cents }} / 100.0 as numeric(12, 2))
{% endmacro %}

{% macro first_value_of(sql) %}
    {{ return(run_query(sql).columns[0].values()[0] if execute else 0) }}
{% endmacro %}

{% macro salted(column) %}md5({{ column }} || '{{ var("salt") }}'){% endmacro %}

{% test at_most(model, column_name, most) %}
select {{ column_name }}
from {{ model }}
where {{ column_name }} > {{ most }} and {{ column_name }} <> 0
{% endtest %}

{% test has_column(model, column_name) %}
{% set names = adapter.get_columns_in_relation(model) | map(attribute="name") | list %}
select 1 as missing where {{ column_name not in names }}
{% endtest %}
