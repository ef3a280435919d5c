gateways:
  prod:
    connection:
      type: duckdb
      database: warehouse.duckdb
default_gateway: prod

model_defaults:
  dialect: duckdb
  start: 2026-01-01

disable_anonymized_analytics: true

linter:
  enabled: true
  rules: [ambiguousorinvalidcolumn, invalidselectstarexpansion]

# In place of an ingestion tool: a ride every twenty minutes, and forty members who change
# their plan every fortnight.
before_all:
  - CREATE SCHEMA IF NOT EXISTS raw
  - >
    CREATE OR REPLACE VIEW raw.rides AS
    SELECT
      n::INT AS ride_id,
      (1 + n * 7 % 40)::INT AS member_id,
      (1 + n * n % 11 % 6)::INT AS station_id,
      TIMESTAMP '2026-01-01' + TO_MINUTES(20 * n) AS started_at,
      (240 + n * 97 % 2400)::INT AS seconds
    FROM RANGE(250000) AS ticks(n)
  - >
    CREATE OR REPLACE VIEW raw.member_changes AS
    SELECT
      member::INT AS member_id,
      CASE WHEN (member + fortnight) % 3 = 0 THEN 'annual' ELSE 'monthly' END AS plan,
      TIMESTAMP '2026-01-01' + TO_DAYS((14 * fortnight + member % 14)::INT) AS changed_at
    FROM RANGE(1, 41) AS members(member), RANGE(250) AS fortnights(fortnight)
