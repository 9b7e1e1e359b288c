seeds:
  - name: countries
    config:
      column_types: {zip: varchar(5), vat: "numeric(4, 2)"}
    columns:
      - {name: code, data_tests: [unique]}
