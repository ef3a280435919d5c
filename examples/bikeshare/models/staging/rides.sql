-- One row per ride, loaded every hour.
MODEL (
  name staging.rides,
  kind INCREMENTAL_BY_TIME_RANGE (time_column started_at),
  cron '@hourly',
  owner operations,
  tags (operations),
  grain ride_id,
  audits (not_null(columns := (ride_id, member_id, station_id)), unique_values(columns := (ride_id)))
);

SELECT
  ride_id,
  member_id,
  station_id, -- Where the ride began
  started_at,
  CEIL(seconds / 60)::INT AS minutes -- Each minute that was begun counts
FROM raw.rides
WHERE started_at BETWEEN @start_ts AND @end_ts
