-- A SQL model, for logic that is plainest in SQL. It reads other models by their bare names.
-- #" How soon the customers of each channel order again.
-- #(dagster) group=marts
-- #(dagster) descriptions { channel="How the customers found the shop." }
-- #(dagster) descriptions { reorders="Orders after a customer's first." }
-- #(dagster) descriptions { median_days="Days since the order before." }
WITH gaps AS (
  SELECT user_id, days_since_last(ordered_on, user_id) AS days FROM current_orders
)
SELECT channel, count(days) AS reorders, median(days) AS median_days
FROM gaps
JOIN customer_history ON customer_history.id = gaps.user_id
GROUP BY channel
ORDER BY channel
