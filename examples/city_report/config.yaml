# Another team's project. It shares the warehouse, and keeps state of its own.
gateways:
  prod:
    connection:
      type: duckdb
      database: ../bikeshare/warehouse.duckdb
    state_schema: city_state

model_defaults:
  dialect: duckdb
  start: 2026-01-01

disable_anonymized_analytics: true
