# It has the name of a public package, and tests of our own under the names of that one's.
name: dbt_utils
