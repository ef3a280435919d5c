AUDIT (name rides_start_at_known_stations, standalone true, owner operations);

SELECT rides.ride_id
FROM staging.rides AS rides
LEFT JOIN staging.stations AS stations ON stations.station_id = rides.station_id
WHERE stations.station_id IS NULL
