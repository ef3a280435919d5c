MODEL (
  name marts.busiest_stations,
  kind VIEW,
  owner operations,
  tags (operations)
);

SELECT station, SUM(departures)::INT AS departures
FROM marts.station_traffic
GROUP BY station
