-- Departures per station and hour, for the crews that move bikes around.
MODEL (
  name marts.station_traffic,
  kind INCREMENTAL_BY_TIME_RANGE (time_column hour),
  cron '@hourly',
  owner operations,
  tags (operations),
  grain (station, hour)
);

SELECT
  stations.station,
  DATE_TRUNC('hour', rides.started_at)::TIMESTAMP AS hour,
  COUNT(*)::INT AS departures
FROM staging.rides AS rides
JOIN staging.stations AS stations ON stations.station_id = rides.station_id
WHERE rides.started_at BETWEEN @start_ts AND @end_ts
GROUP BY 1, 2
