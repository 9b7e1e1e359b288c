"""dbt's tests as checks: a tag where there is one, else a call of a macro, else a SQL file."""
