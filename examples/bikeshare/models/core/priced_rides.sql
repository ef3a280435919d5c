-- The fare rule in one place: 100 cents to unlock, and 15 for each minute after the tenth.
MODEL (
  name core.priced_rides,
  kind EMBEDDED,
  owner finance,
  tags (finance)
);

SELECT
  ride_id,
  member_id,
  station_id,
  started_at,
  (100 + 15 * GREATEST(minutes - 10, 0))::INT AS fare_cents
FROM staging.rides
