snapshots:
  - name: order_history
    relation: source('shop', 'orders')
    config: {unique_key: id, strategy: timestamp, updated_at: updated_at}
    columns:
      - {name: dbt_scd_id, data_tests: [unique]}
  - name: plan_history
    relation: ref('stg_customers')
    config:
      unique_key: customer_id
      strategy: check
      check_cols: [plan]
      hard_deletes: invalidate
      snapshot_meta_column_names: {dbt_valid_from: since, dbt_valid_to: till}
