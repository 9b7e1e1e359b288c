-- Any model can call these. A call is replaced with the body before the SQL is sent.
-- #(dagster) macros

-- The days since the row before, among the rows that have the same `owner`.
CREATE MACRO days_since_last(happened, owner) AS
  happened - lag(happened) OVER (PARTITION BY owner ORDER BY happened);
