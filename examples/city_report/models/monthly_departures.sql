-- What the city's transport office is sent.
MODEL (name city.monthly_departures, kind FULL, cron '@daily');

SELECT DATE_TRUNC('month', hour)::DATE AS month, SUM(departures)::INT AS departures
FROM marts.station_traffic
GROUP BY 1
