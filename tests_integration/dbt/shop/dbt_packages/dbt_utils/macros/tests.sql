{% test expression_is_true(model, expression, column_name="") %}
select * from {{ model }} where not ({{ column_name }} {{ expression }})
{% endtest %}

{% test accepted_range(model, column_name, min_value, max_value) %}
select * from {{ model }} where {{ column_name }} not between {{ min_value }} and {{ max_value }}
{% endtest %}

{% test unique_combination_of_columns(model, combination_of_columns) %}
select 1 as n from {{ model }} group by {{ combination_of_columns | join(", ") }} having count(*) > 1
{% endtest %}
