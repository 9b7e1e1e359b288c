sources:
  - name: shop
    schema: raw
    tables:
      - name: orders
        config:
          loaded_at_field: updated_at
          freshness: {error_after: {count: 12, period: hour}}
        columns:
          - {name: id, data_tests: [not_null]}
          - {name: cents, data_tests: [{unique: {config: {severity: warn}}}]}
      - {name: customers, identifier: Customer List}
      - name: events

models:
  - name: stg_orders
    description: |
      One row for each order.

      Refunds are "negative".
    columns:
      - {name: order_id, description: "The shop's id.\nNever reused.", data_tests: [unique, not_null, has_column]}
      - name: status
        data_tests:
          - accepted_values: {arguments: {values: [placed, in transit, lost]}}
          - not_null: {name: big_orders_have_a_status, config: {where: amount > 10}}
      - name: customer_id
        data_tests:
          - relationships: {arguments: {to: ref('stg_customers'), field: customer_id}}
          - at_most: {arguments: {most: 100}}
      - name: amount
        data_tests:
          - dbt_utils.accepted_range: {arguments: {min_value: -100, max_value: 1000}}
          - at_most: {arguments: {most: 1000}}
          - at_most: {name: few_big_orders, arguments: {most: 0}, config: {warn_if: "> 1", error_if: "> 50"}}
  - name: stg_customers
    columns:
      - {name: customer_id, data_tests: [unique, not_null]}
      - name: plan
        data_tests:
          - unique: {config: {severity: warn}}
