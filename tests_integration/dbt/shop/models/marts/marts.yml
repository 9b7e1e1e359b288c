groups:
  - {name: finance, owner: {email: finance@example.com}}

exposures:
  - {name: board_report, type: dashboard, owner: {name: Board}, depends_on: [ref('orders')]}

models:
  - name: orders
    config:
      group: finance
      alias: fct_orders
      grants: {select: [public]}
      indexes: [{columns: [customer_id]}]
    data_tests:
      - dbt_utils.expression_is_true: {arguments: {expression: amount >= 5}}
      - dbt_utils.unique_combination_of_columns: {arguments: {combination_of_columns: [order_id, customer_id]}}
    columns:
      - {name: order_id, data_tests: [unique, not_null]}
      - name: customer_id
        data_tests:
          - not_null
          - relationships: {arguments: {to: ref('stg_customers'), field: customer_id}}
  - name: revenue
    latest_version: 2
    config: {contract: {enforced: true}}
    columns:
      - {name: country, data_type: varchar(2), constraints: [{type: not_null}]}
      - {name: total, data_type: "numeric(14, 2)", constraints: [{type: check, expression: total >= 0}]}
    versions:
      - {v: 1, columns: [{include: all, exclude: [total]}]}
      - {v: 2}
  - name: calendar
    time_spine: {standard_granularity_column: date_day}
    columns:
      - {name: date_day, granularity: day}
  - name: described_secretly
    description: "Ask for {{ env_var('SHOP_SECRET') }}."

semantic_models:
  - name: orders
    model: ref('orders')
    defaults: {agg_time_dimension: updated_at}
    entities: [{name: order, type: primary, expr: order_id}]
    dimensions: [{name: updated_at, type: time, type_params: {time_granularity: day}}]
    measures: [{name: order_amount, agg: sum, expr: amount}]

metrics:
  - {name: sales, label: Sales, type: simple, type_params: {measure: order_amount}}

unit_tests:
  - name: test_accounts_have_no_country
    model: orders
    given:
      - input: ref('big_orders')
        format: sql
        rows: select 1 as order_id, 7 as customer_id, timestamp '2024-01-01' as updated_at, 5.5 as amount
      - {input: ref('stg_customers'), rows: [{customer_id: 7, plan: test, country: DE}]}
    expect:
      rows: [{order_id: 1, country: null, plan: test}]
  - name: small_orders_are_left_out
    model: by_status
    given:
      - input: ref('stg_orders')
        format: csv
        rows: |
          status,amount
          placed,4
          placed,6
    expect:
      rows: [{status: placed, total: "6.00", customers: 0}]
