-- Fares per day and district.
MODEL (
  name marts.daily_revenue,
  kind INCREMENTAL_BY_TIME_RANGE (time_column day),
  owner finance,
  tags (finance),
  grain (day, district),
  audits (not_null(columns := (district)), enough_rides(at_least := 5))
);

SELECT
  rides.started_at::DATE AS day, -- In UTC
  stations.district,
  COUNT(*)::INT AS rides,
  SUM(rides.fare_cents)::INT AS revenue_cents -- Before tax
FROM core.priced_rides AS rides
JOIN staging.stations AS stations ON stations.station_id = rides.station_id
WHERE rides.started_at BETWEEN @start_ts AND @end_ts
GROUP BY 1, 2
