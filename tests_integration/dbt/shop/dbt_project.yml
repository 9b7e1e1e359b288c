name: shop
profile: shop
flags: {send_anonymous_usage_stats: false}
on-run-end: ["select 1"]
vars:
  minimum: 5
  salt: "{{ env_var('SHOP_SECRET') }}"
models:
  shop:
    staging: {+schema: staging, +tags: [nightly]}
    marts: {+materialized: table}
    incremental: {+materialized: incremental}
