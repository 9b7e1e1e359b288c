select {{ salted("plan") }} as hashed from {{ ref("stg_customers") }}
